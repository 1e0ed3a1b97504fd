// A reply as coloured tokens. A token is {token, bytes, logprob, top_logprobs}, as chat gives it.

// The logprob at which the colour is strongest: a probability of about 1%.
const FULL_SURPRISE = -4.6;

/** Whether the bytes stop partway through a UTF-8 character. */
function endsInsideCharacter(bytes) {
  for (let length = 1; length <= Math.min(3, bytes.length); length++) {
    const byte = bytes.at(-length);
    if (byte < 0x80) return false;
    if (byte >= 0xc0) return length < (byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : 2);
  }
  return false;
}

function formatProbability(logprob) {
  const percent = 100 * Math.exp(logprob);
  return percent < 0.05 ? "<0.1%" : `${percent.toFixed(1)}%`;
}

function alternativesTable(drawn) {
  const isDrawn = (each) => each.token === drawn.token && each.logprob === drawn.logprob;
  const listed = drawn.top_logprobs;
  const rows = (listed.some(isDrawn) ? listed : [...listed, drawn]).map((each) => {
    const name = each.token.replace(/^bytes:(?=\\x)/, "");
    return element(
      "tr",
      { className: isDrawn(each) ? "drawn" : "" },
      cell("name mono", name.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥")),
      cell("", meter(Math.exp(each.logprob))),
      cell("number", formatProbability(each.logprob)),
    );
  });
  return element("table", {}, ...rows);
}

/** Each span holds whole characters, so the tokens that share a character share a span. */
class ReplyView {
  #box = byId("reply");
  #tip = byId("alternatives");
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #tokensOf = new WeakMap();
  #pending = [];
  #chosen = null;
  #isFollowing = false;

  constructor() {
    this.#box.addEventListener("pointerover", ({ target }) => this.#choose(target));
    this.#box.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType === "mouse") this.#choose(null); // a finger leaves as soon as it lifts
    });
    this.#box.addEventListener("blur", () => this.#choose(null));
    this.#box.addEventListener("keydown", (event) => this.#step(event));
    addEventListener("scroll", () => this.#placeTip(), { capture: true });
  }

  clear() {
    this.#pending = [];
    this.#choose(null);
    this.#tip.replaceChildren();
    this.#box.replaceChildren();
  }

  begin() {
    this.#box.setAttribute("aria-busy", "true");
  }

  add(token) {
    this.#pending.push(token);
    if (!endsInsideCharacter(this.#pending.flatMap(({ bytes }) => bytes))) this.#flush();
  }

  /** The token that ended the reply has a probability, but is no part of the text. */
  markEnd() {
    const last = this.#box.lastElementChild;
    if (this.#pending.length || this.#tokensOf.get(last)?.length !== 1) return;
    last.replaceChildren();
    last.classList.add("end");
  }

  finish() {
    if (this.#pending.length) this.#flush();
    this.#box.setAttribute("aria-busy", "false");
  }

  #flush() {
    const tokens = this.#pending.splice(0);
    const text = this.#decoder.decode(new Uint8Array(tokens.flatMap(({ bytes }) => bytes)));
    const span = element("span", { className: "token" }, text);
    span.classList.toggle("break", text.startsWith("\n")); // or there is nothing to point at
    const surprise = (2 * sumOf(tokens, "logprob")) / FULL_SURPRISE;
    const percent = (share) => `${Math.round(100 * Math.min(Math.max(share, 0), 1))}%`;
    span.style.setProperty("--doubt", percent(surprise));
    span.style.setProperty("--surprise", percent(surprise - 1));
    this.#tokensOf.set(span, tokens);
    this.#followEnd();
    this.#box.append(span);
  }

  /** Once a frame, since measuring forces a layout of the whole reply. */
  #followEnd() {
    if (this.#isFollowing) return;
    this.#isFollowing = true;
    const box = this.#box;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    requestAnimationFrame(() => {
      this.#isFollowing = false;
      if (wasAtEnd) box.scrollTop = box.scrollHeight;
    });
  }

  #step(event) {
    const [box, chosen] = [this.#box, this.#chosen];
    const targets = {
      ArrowRight: chosen?.nextElementSibling ?? box.firstElementChild,
      ArrowLeft: chosen?.previousElementSibling ?? box.lastElementChild,
      Escape: null,
    };
    if (!(event.key in targets)) return;
    event.preventDefault();
    targets[event.key]?.scrollIntoView({ block: "nearest" });
    this.#choose(targets[event.key]);
  }

  #choose(span) {
    const tokens = this.#tokensOf.get(span);
    this.#chosen?.classList.remove("chosen");
    this.#chosen = tokens ? span : null;
    this.#tip.hidden = !tokens;
    if (!tokens) return;
    span.classList.add("chosen");
    this.#tip.replaceChildren(...tokens.map(alternativesTable));
    this.#placeTip();
  }

  #placeTip() {
    if (!this.#chosen) return;
    const token = this.#chosen.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height, style } = this.#tip;
    const fitsBelow = token.bottom + height + 12 < innerHeight;
    const rightmost = document.documentElement.clientWidth - width - 8;
    style.left = `${Math.max(8, Math.min(token.left, rightmost))}px`;
    style.top = `${Math.max(8, fitsBelow ? token.bottom + 6 : token.top - height - 6)}px`;
  }
}
