// The API key: asks for it, keeps it for the tab's life, says whose it is, and forgets it.

const KEY_ITEM = "tokenmill-api-key";

class KeyView {
  #dialog = byId("key-dialog");
  #onChange;
  #isLockedOut = false;

  constructor(onChange) {
    this.#onChange = onChange;
    byId("change-key").addEventListener("click", () => this.#ask());
    byId("forget-key").addEventListener("click", () => {
      byId("change-key").focus();
      this.#keep(null);
    });
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(byId("key").value.trim());
    });
    byId("key-cancel").addEventListener("click", () => this.#dialog.close());
    this.#dialog.addEventListener("close", () => (byId("key").value = ""));
    this.#label("");
  }

  get key() {
    return sessionStorage.getItem(KEY_ITEM);
  }

  /** `owner` is what /v1/key gave. */
  show({ tenant, admin, required }) {
    if (this.#isLockedOut) this.#dialog.close();
    this.#isLockedOut = false;
    if (admin) this.#label("Admin key");
    else if (required) this.#label(`Key of ${tenant}`);
    else this.#label(this.key ? "Key not needed" : "");
  }

  /** Asks once, so that the dialog stays shut if it is dismissed. */
  showRefusal() {
    this.#label(this.key ? "Key refused" : "");
    if (this.#isLockedOut) return;
    this.#isLockedOut = true;
    this.#ask();
  }

  #label(text) {
    setText(byId("key-owner"), text);
    byId("key-owner").title = text;
    byId("forget-key").hidden = !this.key;
    setText(byId("change-key"), this.key ? "Change key" : "Enter a key");
  }

  #ask() {
    const isRevoked = this.#isLockedOut && this.key;
    setText(byId("key-title"), this.#isLockedOut ? "This server needs an API key" : "Enter an API key");
    setText(byId("key-problem"), isRevoked ? "The key in this tab no longer works." : "");
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  async #submit(key) {
    const problem = await problemWithKey(key);
    if (!this.#dialog.open) return;
    setText(byId("key-problem"), problem);
    if (problem) return;
    this.#dialog.close();
    if (key !== this.key) this.#keep(key);
  }

  #keep(key) {
    if (key) sessionStorage.setItem(KEY_ITEM, key);
    else sessionStorage.removeItem(KEY_ITEM);
    this.#isLockedOut = false;
    this.#label("");
    this.#onChange();
  }
}

/** Empty if the server knows the key. */
async function problemWithKey(key) {
  const refusal = "That key was not accepted.";
  // No key has other characters, and fetch would throw on them.
  if (!/^[!-~]+$/.test(key)) return refusal;
  try {
    const { admin, required } = await new Server(key).json("v1/key");
    return admin || required ? "" : "That is not an admin key, and this server needs no other.";
  } catch (error) {
    return error.status === 401 ? refusal : error.message;
  }
}
