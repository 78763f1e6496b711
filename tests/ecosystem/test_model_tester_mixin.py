"""The tests that Transformers runs on each of its own models."""

import unittest
from unittest.mock import patch

import torch
from transformers.models.auto import modeling_auto
from transformers.testing_utils import torch_device

from tests.ecosystem.common_tests import import_model_tester_mixin
from tests.model.helpers import NEEDS_NO_IDS, make_config
from tricore_hf import TriCoreForCausalLM, TriCoreForSequenceClassification, TriCoreForTokenClassification, TriCoreModel

ModelTesterMixin = import_model_tester_mixin()
# The mixin shrinks the vocabulary to 4, and makes pads of 0 and 3.
ROLES = {"no_write_token_ids": [1, 2], "hold_trace_token_ids": [1], "reset_trace_token_ids": [2]}


class Inputs:
    batch_size, seq_length, hidden_size, num_hidden_layers, vocab_size, num_labels = 3, 7, 10, 2, 99, 3
    is_training = True

    def __init__(self, **settings):
        self.settings = settings

    def get_config(self):
        return make_config(vocab_size=self.vocab_size, num_labels=self.num_labels, **ROLES | self.settings)

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(self.vocab_size, (self.batch_size, self.seq_length), device=torch_device)
        mask = torch.ones_like(ids)
        mask[0, :2] = mask[1, -2:] = 0
        return self.get_config(), {"input_ids": ids, "attention_mask": mask}


class TestTriCore(ModelTesterMixin, unittest.TestCase):
    all_model_classes = (
        TriCoreModel,
        TriCoreForCausalLM,
        TriCoreForSequenceClassification,
        TriCoreForTokenClassification,
    )
    model_tester = Inputs()
    has_attentions = False
    test_can_init_all_missing_weights_before_2023 = True  # or it is skipped for want of a copyright year

    def setUp(self):
        """The mixin tells what labels a class takes from these lists of built-in models."""
        classifiers = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        self.enterContext(patch.dict(classifiers, tricore=TriCoreForSequenceClassification.__name__))
        taggers = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
        self.enterContext(patch.dict(taggers, tricore=TriCoreForTokenClassification.__name__))
        self.enterContext(patch.dict(modeling_auto.MODEL_MAPPING_NAMES, tricore=TriCoreModel.__name__))

    def test_inputs_embeds(self):
        self.model_tester = Inputs(**NEEDS_NO_IDS)
        super().test_inputs_embeds()

    def test_inputs_embeds_matches_input_ids(self):
        self.model_tester = Inputs(**NEEDS_NO_IDS)
        super().test_inputs_embeds_matches_input_ids()

    @unittest.skip("loads torch's oldest file format, which torch 2.16 refuses for any model")
    def test_torch_save_load(self):
        pass

    @unittest.skip("asks for GenerationTesterMixin, which is not distributed; tests/model covers generation")
    def test_generation_tester_mixin_inheritance(self):
        pass
