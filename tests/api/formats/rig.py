"""Models that have a real chat template, and a tokenizer of bytes and that template's markers."""

import dataclasses
import json
import re
from functools import cache

import tokenizers

from harness import MODEL
from tests.api.dialects.rig import CHAT, HELLO, Rig
from tests.support import EOS
from tests.support.templates import real_templates
from tokenmill.catalog import open_model
from tokenmill.events import Ended, Finished, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.dialects.rendering import ReplyView
from tokenmill_api.parsing.reply import ReplyParser
from tokenmill_api.parsing.syntax import Kind
from tokenmill_api.prompting.served import ServedModel
from tokenmill_worker.text.output import Output, OutputRules

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_MARKERS = re.compile(
    r"""<\|[\w/"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|｜DSML｜|\]<\]minimax\[>\["""
    r"|</?(?:(?:mm:)?think|(?:minimax:)?tool_call|arg_key|arg_value)>"
)


@dataclasses.dataclass(frozen=True)
class Case:
    template: str
    format: str
    end: str
    """What the template ends an assistant's turn with. Spaces separate alternatives."""
    writes: str = "thought text parallel null"
    """What the template can write beside one call."""

    def __str__(self):
        return self.template


_CHATML, _DEEPSEEK = "<|im_end|>", "<｜end▁of▁sentence｜>"
CASES = [
    Case("Qwen-Qwen3-0.6B", "hermes", _CHATML),
    Case("ibm-granite-granite-4.0", "hermes", "<|end_of_text|>", "text parallel null"),
    Case("meta-llama-Llama-3.3-70B-Instruct", "llama3", "<|eot_id|>", "null"),
    Case("Qwen3-Coder", "qwen3_coder", _CHATML, "text parallel null"),
    Case("qwen3_coder_v2", "qwen3_coder", _CHATML, "text parallel null"),
    Case("Qwen3.5-4B", "qwen3_coder", _CHATML),
    Case("GLM-4.6", "glm", ""),
    Case("GLM-4.7-Flash", "glm", ""),
    Case("gptoss", "harmony", "<|call|> <|return|>", "thought null"),
    Case("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "</s>"),
    Case("unsloth-mistral-Devstral-Small-2507", "mistral", "</s>", "text parallel null"),
    Case("Mistral-Small-3.2-24B-Instruct-2506", "mistral", "</s>", "parallel null"),
    Case("mistralai-Mistral-Nemo-Instruct-2407", "mistral_nemo", "</s>", "parallel null"),
    Case("gemma4_v5", "gemma4", "<|tool_response> <turn|>"),
    Case("google-gemma-4-31B-it", "gemma4", "<|tool_response> <turn|>", "parallel null"),
    Case("deepseekv3_v2", "deepseek_v3", _DEEPSEEK, "text parallel null"),
    Case("deepseekv3_v5", "deepseek_v3.1", _DEEPSEEK, "text parallel null"),
    Case("deepseek-ai-DeepSeek-V3.2", "deepseek_v3.2", _DEEPSEEK),
    Case("deepseek-ai-DeepSeek-V4", "deepseek_v4", _DEEPSEEK),
    Case("deepseekv4_1_flash", "deepseek_v4.1", _DEEPSEEK),
    Case("moonshotai-Kimi-K2", "kimi_k2", _CHATML, "text parallel null"),
    Case("Kimi-K2-Thinking", "kimi_k2", _CHATML, "text parallel null"),
    Case("MiniMax-M1", "minimax_m1", "<end_of_sentence>", "parallel null"),
    Case("MiniMax-M2", "minimax_m2", "[e~["),
    Case("MiniMax-M3", "minimax_m3", "[e~[", "thought text parallel"),
    Case(
        "ibm-granite-granite-3.3-2B-Instruct", "granite3", "<|end_of_text|>", "text parallel null"
    ),
    Case("phi4_mini", "phi4_mini", "<|end|></s>", "text parallel null"),
]
ONE_OF_EACH = list({case.format: case for case in reversed(CASES)}.values())[::-1]


def case_for(name):
    return next(case for case in CASES if name in (case.template, case.format))


@cache
def _card():
    return open_model(MODEL)


@cache
def model_with(template, markers="special"):
    """The markers are `special` tokens, `added` ones, or plain `text`."""
    source = real_templates()[template]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id_ for id_, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", "</s>"])
    if markers != "text":
        add = backend.add_special_tokens if markers == "special" else backend.add_tokens
        add(sorted(set(_MARKERS.findall(source))))
    card = dataclasses.replace(
        _card(),
        tokenizer=Tokenizer(backend.to_str()),
        tokenizer_config=SPECIAL_TOKENS | {"chat_template": source},
        vocab_size=backend.get_vocab_size(),
        context_length=10**6,
        eos_token_ids=frozenset({EOS}),
    )
    return ServedModel(card, {})


def ask(case, markers="special", /, **fields):
    return Rig(CHAT, model_with(getattr(case, "template", case), markers), **fields)


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": f"Does {name}", "parameters": parameters}
    return {"type": "function", "function": function}


def says(text="", thought="", calls=()):
    """An assistant's message, as a client sends it back."""
    listed = [
        {
            "id": f"call_{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": listed}


def thinking(is_on):
    return {"chat_template_kwargs": {"enable_thinking": is_on, "thinking": is_on}}


def written_by_template(case, message, **fields):
    """What the model must write for the template to show this message."""
    prompt = ask(case, **fields).prompt_text
    turn = ask(case, messages=[*HELLO, message], add_generation_prompt=False, **fields).prompt_text
    end = rf"({'|'.join(map(re.escape, case.end.split()))})\s*$"
    if turn.startswith(prompt):
        return re.sub(end, "", turn.removeprefix(prompt))
    # The template marks the lack of a thought in one way in a prompt, and in another in a history.
    header = re.sub(r"(<\|channel>thought\n<channel\|>|<think>\s*(</think>)?)$", "", prompt)
    assert turn.startswith(header)
    reply = re.sub(end, "", turn.removeprefix(header)).removeprefix("</think>")
    return "</think>" * prompt.rstrip().endswith("<think>") + reply


def parse(rig, parts):
    """The thought, the text and the calls in a reply that comes in these parts."""
    parser = ReplyParser(ReplyView.decode(rig.prepared.view).syntax)
    pieces = [piece for part in parts for piece in parser.feed(Token(0, -1, part))]
    texts, calls = {Kind.REASONING: "", Kind.TEXT: ""}, []
    for kind, text in pieces + parser.finish():
        if kind is Kind.CALL:
            calls.append([text, ""])
        elif kind is Kind.ARGUMENTS:
            calls[-1][1] += text
        else:
            texts[kind] += text
    return *texts.values(), [tuple(call) for call in calls]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def answer_to(rig, reply, reason="stop"):
    """The choice that a client gets for a text or its ids, by way of a worker's detokeniser."""
    if isinstance(reply, str):
        reply = rig.tokenizer.encode(reply, add_special_tokens=False)
    output = Output(OutputRules(rig.params, rig.tokenizer, frozenset({EOS})), 0, 10**6)
    tokens = [Token(0, id_, output.push(id_)) for id_ in [*reply, *[EOS] * (reason == "stop")]]
    log = [Prefilled(0, 0), *tokens, Finished(0, reason), Ended(Status.COMPLETED, at_ms=2000)]
    return rig.whole(log)["choices"][0]


def calls_in(choice):
    calls = choice["message"].get("tool_calls", [])
    return decoded(tuple(call["function"].values()) for call in calls)


def read_reply(name, reply, **fields):
    """Its thought, text and calls, which must be the same whole as character by character."""
    rig = ask(case_for(name), **thinking(False) | fields)
    thought, text, calls = parse(rig, reply)
    assert parse(rig, [reply]) == (thought, text, calls)
    return thought, text, decoded(calls)
