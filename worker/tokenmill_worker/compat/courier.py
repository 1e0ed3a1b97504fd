"""Release 1's exchanger, which was itself the listener on its one wake channel."""

from tokenmill_worker.serving.exchange import Exchanger


class Courier(Exchanger):
    def on_message(self, message: bytes) -> None:
        self._first.on_message(message)

    def on_subscribed(self) -> None:
        self._first.on_subscribed()

    def on_tick(self) -> None:
        self._first.on_tick()
