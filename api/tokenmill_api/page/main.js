// Polls the server for as long as the page is in view.

const POLL_MS = 1000;

/** Cuts the pause before the next poll short. */
let wake = () => {};

const keyView = new KeyView(startOver);
const fleetView = new FleetView();
const jobsView = new JobsView(() => wake());
const usageView = new UsageView(() => wake());
let server = new Server(keyView.key);
const playground = new Playground(server);
/** What /v1/key last gave. Null if it has not answered this `server`, or has refused it. */
let owner = null;

/** Leaves nothing of one tenant's for the next. */
function startOver() {
  server.close();
  server = new Server(keyView.key);
  owner = null;
  playground.startOver(server);
  jobsView.clear();
  usageView.clear();
  wake();
}

async function refresh(asked) {
  const answer = await asked.json("v1/key");
  if (owner && (owner.tenant !== answer.tenant || owner.admin !== answer.admin)) return startOver();
  owner = answer;
  keyView.show(owner);
  fleetView.show(await asked.json("v1/fleet"));
  // The fleet also has the models that are removed, and take no more requests.
  const generating = (await asked.json("v1/models")).data.filter(({ task }) => !task);
  playground.offer(generating.map(({ id }) => id));
  await jobsView.refresh(asked, answer.admin);
  if (answer.admin) await usageView.refresh(asked);
  byId("version").textContent ||= (await asked.json("version")).version;
}

async function poll(asked) {
  const { classList } = document.querySelector("main");
  try {
    await refresh(asked);
    classList.remove("stale");
  } catch (error) {
    if (!(error instanceof ServerError)) reportError(error);
    if (asked.isClosed) return;
    classList.add("stale");
    if (error.status !== 401) return showHealth(error.message, "bad");
    if (owner) startOver();
    showHealth("Needs a key", "busy");
    keyView.showRefusal();
  }
}

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await poll(server);
  await Promise.race([woken, sleep(POLL_MS)]);
}
