// Fetches the page again and changes only what differs, so that focus, selected text, scroll
// positions and whatever is being typed stay as they are. Every page also works without this.

const PATIENCE = 15_000;
const NOTICE_FOR = 10_000;
const main = document.querySelector("main");
const toggle = document.querySelector("#live");
const offline = document.querySelector("#offline");
let updated = new Date();
let timer;
let round = 0;

const clock = (date) => `${date.toISOString().slice(11, 19)} UTC`;
// Not `node.id`, which for a form is its field of that name.
const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id")} ${node.dataset?.key}`;

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("input:not([type=hidden]), select")) return;
  // A ticked row must not leave the list, or its action would be for all the others.
  if (old.matches("#rows:has(tbody :checked)")) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.matches(".plot")) return; // charts.js fills it
  // A row keeps its element when it moves, so a focused link never turns into another row's.
  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(keyOf(child))) spare.set(keyOf(child), []);
    spare.get(keyOf(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const match = spare.get(keyOf(child))?.shift();
    if (match) update(match, child);
    return match ?? child;
  });
  for (const gone of [...spare.values()].flat()) gone.remove();
  arrange(old, children);
}

// Moving an element takes its focus away, so the others are moved around the one that has it.
function arrange(parent, children) {
  let next = null;
  for (const child of children.reverse()) {
    const inPlace = child.parentNode === parent && child.nextSibling === next;
    if (!inPlace && !child.contains(document.activeElement)) parent.insertBefore(child, next);
    next = child;
  }
}

async function fetchPage() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
  return [response, new DOMParser().parseFromString(await response.text(), "text/html")];
}

async function refresh() {
  const mine = ++round;
  const [response, page] = await fetchPage().catch(() => []);
  if (mine !== round) return;
  const fresh = page?.querySelector("main");
  const error = fresh?.querySelector("#error [role=alert]");
  const passing = response?.status >= 500 || response?.status === 429;
  if (!response) warn("The dashboard's server does not answer.");
  else if (response.status === 401) warn("You are signed out. Reload the page to sign in.");
  else if (!fresh) warn(`The server answered with status ${response.status}.`);
  else if (error && passing && !main.querySelector("#error")) warn(error.textContent);
  else {
    const state = main.querySelector("h1 .badge")?.textContent;
    update(main, fresh);
    dispatchEvent(new Event("refreshed"));
    // The notice of a change goes before it can become untrue.
    const movedOn = state && state !== main.querySelector("h1 .badge")?.textContent;
    if (movedOn || performance.now() > NOTICE_FOR) document.querySelector("#notice")?.remove();
    document.title = page.title;
    updated = new Date();
    offline.hidden = true;
    toggle.classList.remove("bad");
  }
  schedule();
}

function warn(cause) {
  const text = `${cause} What is shown is from ${clock(updated)}.`;
  if (offline.textContent !== text) offline.textContent = text;
  offline.hidden = false;
  main.classList.add("outdated");
  toggle.classList.add("bad");
}

function schedule(seconds = main.dataset.every) {
  clearTimeout(timer);
  const wanted = toggle.ariaPressed === "true" && !document.hidden;
  if (wanted && seconds !== undefined) timer = setTimeout(refresh, seconds * 1000);
}

// The notice of a change is shown once, and is no part of a link that somebody copies.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
}

if (main.dataset.every && toggle) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    const live = toggle.ariaPressed !== "true";
    toggle.ariaPressed = String(live);
    toggle.textContent = live ? "Live" : `Frozen at ${clock(updated)}`;
    round++;
    schedule(0);
  });
  document.addEventListener("visibilitychange", () => schedule(0));
  // A page that opened with a part still loading asks at once, and the server waits for that part.
  schedule(main.dataset.every < 1 ? 0 : undefined);
}

// A pause takes seconds to hold. Meanwhile its form shows that it is busy, and is not sent twice.
for (const form of document.querySelectorAll("form[method=post]")) {
  form.addEventListener("submit", (event) => {
    if (form.ariaBusy === "true") event.preventDefault();
    form.ariaBusy = "true";
  });
  addEventListener("pageshow", () => (form.ariaBusy = null));
}

// What is typed replaces the value that a form opens with.
document.querySelector("input[autofocus]")?.select();

// The page may show only the start of a result, so a copy fetches the whole.
main.addEventListener("click", async ({ target }) => {
  if (!target.dataset.copy) return;
  try {
    const response = await fetch(target.dataset.copy);
    if (!response.ok) throw new Error(response.statusText);
    await navigator.clipboard.writeText(await response.text());
    target.textContent = "Copied";
  } catch {
    // A page that is not served over HTTPS may have no clipboard.
    getSelection().selectAllChildren(target.closest("section").querySelector("pre"));
    target.textContent = "Selected what is shown";
  }
});
