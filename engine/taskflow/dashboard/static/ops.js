// Keeps the page current, sends a form once, and asks before a small action that is hard to undo.
// Everything works without it.
const REFRESH_MS = 5000;
let sending = false;

const isTypedIn = (node) => Boolean(node.querySelector?.("[data-edited]"));
const isInUse = (node) => isTypedIn(node) || node.contains(document.activeElement);

// Equal for the old and the new form of one thing. A button under the focus must never come to mean another run.
function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const names = ["id", "aria-label", "action", "href"].map((name) => node.getAttribute(name));
  const subject = { TR: "td", SECTION: "h2", FORM: "[type=hidden]:is([name=name], [name=queue], [name=tag])" }[node.nodeName];
  const about = subject && node.querySelector(subject);
  return JSON.stringify([node.nodeName, ...names, about?.value ?? about?.textContent.match(/\S+/)]);
}

// Changes only what differs, so the cursor, a selection and the scrolling stay. So does a form that is being filled in.
function update(old, fresh) {
  if (old.isEqualNode(fresh) || (old.nodeName === "FORM" && isTypedIn(old))) return;
  if (!(old instanceof Element)) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  updateChildren(old, [...fresh.childNodes]);
}

// No node is moved, since that would take its focus.
function updateChildren(parent, wanted) {
  const identities = wanted.map(identity);
  const left = [...parent.childNodes].map((node) => ({ node, is: identity(node) }));
  const drop = (some) => some.forEach(({ node }) => isTypedIn(node) || node.remove());
  wanted.forEach((fresh, index) => {
    const stopsAt = ({ node, is }) => is === identities[index] || (isInUse(node) && identities.includes(is, index));
    const place = fresh instanceof Element ? left.findIndex(stopsAt) : 0;
    if (left[place]?.is !== identities[index]) return parent.insertBefore(fresh, left[0]?.node ?? null);
    drop(left.splice(0, place));
    update(left.shift().node, fresh);
  });
  drop(left);
}

// Returns why the page is out of date, if it is.
async function refresh() {
  const main = document.querySelector("main[data-live]");
  if (!main || document.hidden) return;
  const response = await fetch(location.href, { headers: { Accept: "text/html", "TaskFlow-Refresh": "yes" } });
  if (response.redirected) return sending || isTypedIn(main) ? "Your login has ended. Reload to log in." : location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-live]");
  if (!fresh) return page.getElementById("problem")?.textContent ?? `The server answers with status ${response.status}.`;
  if (!sending) update(main, fresh);
}

async function keepRefreshing() {
  const cause = await refresh().catch(() => "TaskFlow does not answer.");
  const stale = document.getElementById("stale");
  const text = cause ? `This page is out of date. ${cause}` : "";
  if (stale.textContent !== text) stale.textContent = text; // or a screen reader would say it again
  stale.hidden = !cause;
  setTimeout(keepRefreshing, REFRESH_MS);
}

setTimeout(keepRefreshing, REFRESH_MS);
addEventListener("input", (event) => (event.target.dataset.edited = "yes"));
// The second click of two may land on the next page, where another run's button has moved into that place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});
addEventListener("submit", (event) => {
  const { method, dataset } = event.target;
  if (method !== "post") return;
  if (sending || (dataset.confirm && !confirm(dataset.confirm))) return event.preventDefault();
  sending = true;
});
addEventListener("pageshow", () => (sending = false));
window.navigation?.addEventListener("navigateerror", () => (sending = false)); // the operator has pressed Stop
