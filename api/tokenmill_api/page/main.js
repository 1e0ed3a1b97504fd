// Polls the server for as long as the page is in view.

const POLL_MS = 1000;
const RECENT_JOBS = 8;

const keyDialog = new KeyDialog();
const fleetView = new FleetView();
const playground = new Playground();

async function refresh() {
  const fleet = await getJson("v1/fleet");
  fleetView.show(fleet);
  playground.offer(fleet.models.map(({ model }) => model));
  showJobs((await getJson(`v1/jobs?limit=${RECENT_JOBS}`)).data);
  byId("version").textContent ||= (await getJson("version")).version;
}

async function poll() {
  const { classList } = document.querySelector("main");
  try {
    await refresh();
    classList.remove("stale");
  } catch (error) {
    classList.add("stale");
    if (error.status === 401) {
      showHealth("Needs a key", "busy");
      await keyDialog.ask();
      return poll();
    }
    showHealth(error.status ? error.message : "The server is not answering", "bad");
  }
}

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
