"""How long TriCore and its peers train before they reach one loss on text."""
