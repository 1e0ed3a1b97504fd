"""Real parts and scripted models for the tests to stand on."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Token ids of that model.
EOS, NEWLINE, GARDEN, APPLE = 2, 198, 4480, 11977
