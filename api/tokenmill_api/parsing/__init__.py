"""How models mark up a reply, and how to split one into reasoning, text and calls as it arrives."""
