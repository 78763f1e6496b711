"""`tricore serve` on the loopback address, with OpenAI's own client."""

import logging
import pickle
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from tests.ecosystem.helpers import make_text_model
from tricore_hf import serving
from tricore_hf.cli import main
from tricore_hf.data.tokenizers import byte_tokenizer
from tricore_hf.loading import load_model

openai, uvicorn = pytest.importorskip("openai"), pytest.importorskip("uvicorn")
NAME = "runs/chat"
TEMPLATE = "{% for x in messages %}{{ x.role }}: {{ x.content }};{% endfor %}assistant:"


@torch.no_grad()
def save_chat_model(folder):
    """It writes only letters, which every way of decoding agrees on."""
    model, tokenizer = make_text_model(num_hidden_layers=1), byte_tokenizer()
    model.generation_config.suppress_tokens = [x for x in range(257) if not 97 <= x <= 122]
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The client, the server and the model's folder. The command runs in a thread of this process."""
    folder, servers, level = tmp_path_factory.mktemp("served"), [], logging.getLogger("transformers").level
    save_chat_model(folder / NAME)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        run = uvicorn.Server.run
        patch.setattr(uvicorn.Server, "run", lambda server, **given: servers.append(server) or run(server, **given))
        patch.setenv("TRICORE_BACKEND", "torch")  # the model's own process need not load Numba
        patch.setenv("NO_PROXY", "127.0.0.1")
        command = threading.Thread(target=main, args=(["serve", NAME, f"--port={port}", "--device=cpu"],), daemon=True)
        command.start()
        while not (servers and servers[0].started):
            assert command.is_alive()
            time.sleep(0.05)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0), servers[0], folder
        servers[0].should_exit = True
        command.join()
    logging.getLogger("transformers").setLevel(level)


def ask(client, text, stream=False):
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model=NAME, messages=messages, max_tokens=12, stream=stream)
    if stream:
        return "".join(x.choices[0].delta.content or "" for x in reply if x.choices)
    return reply.choices[0].message.content


def complete(client, prompt):
    request = {"model": NAME, "prompt": prompt, "max_tokens": 12}
    return client.post("/completions", body=request, cast_to=object)["choices"][0]["text"]


def test_several_clients_at_once_each_get_what_generate_gives(served):
    client, server, folder = served
    model, tokenizer = load_model(str(folder / NAME), "cpu")
    texts = ["a", "Where is Mary?", "naïve", "0123456789" * 30, "Q", "~!"]
    prompts = [torch.tensor([list(f"user: {x};assistant:".encode())]) for x in texts]
    expected = [tokenizer.decode(model.generate(x, max_new_tokens=12)[0, -12:]) for x in prompts]
    with ThreadPoolExecutor(len(texts)) as pool:
        assert list(pool.map(ask, [client] * len(texts), texts, [True, False] * 3)) == expected
    assert len(set(expected)) > 1
    assert complete(client, "user: a;assistant:") == expected[0]
    assert [x.getsockname()[0] for listener in server.servers for x in listener.sockets] == ["127.0.0.1"]


def test_bad_requests_are_refused_and_the_server_goes_on(served):
    client, messages = served[0], [{"role": "user", "content": "a"}]
    before = ask(client, "a")
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="another", messages=messages)
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client.chat.completions.create(model=NAME, messages=messages, extra_body={"nonsense": 1})
    assert "nonsense" in refusal.value.response.text
    with pytest.raises(openai.APIStatusError):
        complete(client.with_options(default_headers={"Connection": "close"}), "")  # older servers hang up on it
    assert ask(client, "a") == before


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_the_guides_requests_run(served):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text("utf-8")
    examples = "".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    exec(examples.replace(":8000", f":{served[0].base_url.port}"), names := {})
    assert len(names["streamed"]) == 20


def test_a_port_in_use_and_missing_libraries_get_one_line(served, monkeypatch):
    with pytest.raises(SystemExit, match="Choose another --host or --port"):
        main(["serve", NAME, f"--port={served[0].base_url.port}"])
    monkeypatch.setattr(serving, "is_serve_available", lambda: False)
    with pytest.raises(SystemExit, match=r"tricore-hf\[serve\]"):
        main(["serve", NAME])


@pytest.mark.parametrize("kind", ["shipped", "adapter"])
def test_a_model_that_the_server_cannot_find_or_read_is_handed_over_under_its_name(kind, tmp_path, monkeypatch):
    save_chat_model(tmp_path / "base")
    typed, handed = str(tmp_path / kind), []
    if kind == "shipped":
        typed = kind
        monkeypatch.setattr("tricore_hf.loading.SHIPPED", [kind])
        monkeypatch.setattr("tricore_hf.loading.pretrained_path", lambda _: str(tmp_path / "base"))
    else:
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(target_modules=["out_proj"], init_lora_weights=False)
        peft.get_peft_model(load_model(str(tmp_path / "base"))[0], lora).save_pretrained(typed)
    read = serving.TriCoreForCausalLM.from_pretrained
    monkeypatch.setattr(
        "transformers.cli.serve.Serve", lambda name, **_: handed.extend([name, read(name).state_dict()])
    )
    monkeypatch.setattr(serving, "_is_loopback", lambda *_: True)
    main(["serve", typed])
    assert handed[0] == kind
    torch.testing.assert_close(handed[1], load_model(typed, "cpu")[0].state_dict())


def test_the_servers_process_loads_the_quantised_model(tmp_path, monkeypatch):
    from transformers.cli.serving.model_manager import transformers

    make_text_model(num_hidden_layers=1, hidden_size=32).save_pretrained(tmp_path)
    monkeypatch.setattr(transformers, "TriCoreForCausalLM", None, raising=False)  # so that it is undone afterwards
    sent = pickle.dumps(serving._RegisteringDevice("cpu", "int8"))
    transformers.TriCoreForCausalLM = None
    assert pickle.loads(sent) == "cpu"
    assert transformers.TriCoreForCausalLM.from_pretrained(tmp_path).lm_head.packed.dtype == torch.int8
