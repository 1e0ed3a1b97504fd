"""A whole dialect that shares nothing with OpenAI's. Run the module for a front end with it."""

from tokenmill.jobs import Status
from tokenmill_api.dialects import registry
from tokenmill_api.dialects.base import Body, Dialect
from tokenmill_api.dialects.generation import Delivery, Generation, Length, Sampling
from tokenmill_api.dialects.rendering import VIEW_VERSION, Renderer, ReplyView, encode
from tokenmill_api.dialects.validation import Count
from tokenmill_api.prompting.conversation import Conversation


class PlainView(ReplyView, frozen=True, kw_only=True):
    label: str = ""


class PlainRequest(Body):
    question: str
    limit: Count | None = None
    live: bool = False
    label: str = ""

    def delivery(self):
        return Delivery(is_streamed=self.live)

    def translate(self, model, history):
        messages = [{"role": "user", "content": self.question}]
        return Generation(
            prompt=Conversation(param="question", messages=messages),
            length=Length("limit", self.limit, None),
            sampling=Sampling(temperature=0),
            view=PlainView(version=VIEW_VERSION, label=self.label),
        )


class PlainRenderer(Renderer):
    id_prefix = "plain_"
    view_type = PlainView

    def _start(self):
        self._texts = []

    def open(self):
        return []

    def body(self, status: Status):
        made = self.usage().output_tokens
        return {"label": self._view.label, "answer": "".join(self._texts), "made": made}

    def _token(self, event):
        self._texts.append(event.text)
        return [b"data: %b\n\n" % encode(event.text)] if self._makes_frames else []

    def _prefilled(self, event):
        return []

    _finished = _ended = _prefilled


DIALECT = Dialect("/v1/plain", PlainRequest, PlainRenderer, lambda error: {"sorry": error.message})

if __name__ == "__main__":
    registry.DIALECTS = {**registry.DIALECTS, DIALECT.url: DIALECT}  # in place of a line in it
    from tokenmill_ops.cli import main

    main()
