"""What OpenAI's three dialects have in common."""
