// The session, the address, and keeping a page up to date.
import { age, h, morph } from "/dom.js";
import { pages } from "/pages.js";

const [main, alarm, freshness] = ["main", "#alarm", "#freshness"].map((name) => document.querySelector(name));
// The server answers every few seconds, even with no news.
const STALE_MS = 15000;
let page, answer, heard, fault, refusal, following;

const ask = (path, options = {}) =>
  fetch(`/api/${path}`, { ...options, headers: { ...options.headers, authorization: `Bearer ${localStorage.key_}` } });
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

function tick() {
  const isStale = Boolean(answer && (fault || Date.now() - heard > STALE_MS));
  const absence = answer?.absence && `No hub is running (${answer.absence}), so no status can be trusted.`;
  const words = [isStale && "Stale: this is what was last known.", fault, absence, refusal].filter(Boolean).join(" ");
  if (alarm.textContent !== words) alarm.textContent = words;
  freshness.textContent = isStale ? `Stale, from ${age(heard)}` : answer ? "● Live" : fault ? "" : "Loading…";
  document.body.classList.toggle("stale", isStale);
  for (const time of main.querySelectorAll("time")) time.textContent = age(time.dateTime);
}

function draw() {
  const [word, ...names] = page.split("/");
  const content = answer && pages[word](answer.view, new URLSearchParams(location.search), ...names);
  morph(main, h("main", {}, content));
  document.title = `${main.querySelector("h1")?.firstChild.textContent ?? "Console"} · Farside`;
  tick();
}

async function follow() {
  following?.abort();
  following = new AbortController();
  const { signal } = following;
  [page, answer, fault, refusal] = [location.pathname.slice(1) || "fleet"];
  for (const link of document.querySelectorAll("nav a")) {
    const section = /^(rollout|telemetry)/.exec(page)?.[0] ?? "fleet";
    link.ariaCurrent = link.textContent.toLowerCase().startsWith(section) ? "page" : null;
  }
  draw();
  for (let tag = ""; !signal.aborted; await sleep(fault ? 2000 : 300)) {
    try {
      const response = await ask(`view/${page}`, { signal, headers: { "if-none-match": tag } });
      const body = await response.text();
      if (signal.aborted) return;
      fault = response.ok || response.status === 304 ? null : body;
      if (!fault) heard = Date.now();
      if (response.ok) {
        [answer, tag] = [JSON.parse(body), response.headers.get("etag")];
        draw();
        requestAnimationFrame(() => setTimeout(() => (document.body.dataset.shownMs ??= performance.now())));
      }
    } catch (error) {
      if (signal.aborted) return;
      fault =
        error instanceof TypeError && /fetch|network|load/i.test(error.message)
          ? "The console does not answer; is `farside console` still running?"
          : String(error);
    }
    tick();
  }
}

function go(address) {
  history.pushState(null, "", address);
  main.replaceChildren();
  main.focus();
  scrollTo(0, 0);
  follow();
}

document.addEventListener("click", async (event) => {
  const [link, button] = ["a", "button[data-action]"].map((name) => event.target.closest(name));
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link.href);
  } else if (button) {
    const response = await ask(button.dataset.action, { method: "POST" }).catch(() => null);
    refusal = response?.ok ? null : `That was not done: ${(await response?.text()) ?? "the console does not answer"}`;
    tick();
  }
});

main.addEventListener("input", ({ target }) => {
  if (target.name === "site")
    return target.list.querySelector(`[value="${CSS.escape(target.value)}"]`) && go(`/telemetry/${target.value}`);
  const query = new URLSearchParams(location.search);
  target.value ? query.set(target.name, target.value) : query.delete(target.name);
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
  draw();
});

// A grid is one stop for Tab, and the arrows move within it.
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const search = main.querySelector("input");
  if (key === "/" && search && !target.matches("input")) {
    event.preventDefault();
    return search.focus();
  }
  if (!target.matches(".cells a")) return;
  const cells = [...target.parentNode.children];
  const [at, across] = [cells.indexOf(target), cells.findIndex((cell) => cell.offsetTop > cells[0].offsetTop)];
  const down = across < 0 ? cells.length : across;
  const to = {
    ArrowLeft: at - 1,
    ArrowRight: at + 1,
    ArrowUp: at - down,
    ArrowDown: at + down,
    Home: 0,
    End: cells.length - 1,
  }[key];
  if (to === undefined) return;
  event.preventDefault();
  cells[to]?.focus();
});

async function enter() {
  if (location.hash) {
    const response = await ask("session", { method: "POST", body: location.hash.slice(1) });
    if (response.ok) localStorage.key_ = await response.text();
    history.replaceState(null, "", location.pathname + location.search);
  }
  main.replaceChildren();
  follow();
}

addEventListener("popstate", enter);
setInterval(tick, 1000);
enter();
