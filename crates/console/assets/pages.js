// Each page, as a function of its view and of the address's query.
import { ago, h, span, table } from "/dom.js";

// A state has a sign and a word, so colour never stands alone.
const TONES = {
  good: ["✓", "Ready", "Current", "Succeeded", "Completed", "Applied", "PASS", "True"],
  busy: [
    "↻",
    "Provisioning",
    "Upgrading",
    "Deploying",
    "Terminating",
    "InProgress",
    "In progress",
    "Running",
    "Undoing",
  ],
  wait: ["…", "Waiting", "Paused", "AwaitingApproval", "Undone", "Superseded", "SKIP"],
  warn: ["!", "Degraded", "Function failing", "Not Ready", "WARN", "Aborted"],
  bad: ["✕", "Blocked", "Failed", "Stalled", "Stopped", "Revoked", "NotFound", "FAIL", "False"],
};
const LOOKS = new Map(
  Object.entries(TONES).flatMap(([tone, [sign, ...states]]) => states.map((state) => [state, [tone, sign]])),
);
const look = (state) => LOOKS.get(state) ?? ["unknown", "?"];
const badge = (state, words = state ?? "Unknown") =>
  h("span", { class: `badge ${look(state)[0]}` }, `${look(state)[1]} ${words}`);
const address = (...parts) => `/${parts.map(encodeURIComponent).join("/")}`;
const link = (page, { namespace, name }) => h("a", { href: address(page, namespace, name) }, name);
const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
const quiet = (...words) => h("p", { class: "quiet" }, words);
const section = (title, ...content) => h("section", {}, h("h2", {}, title), content);
const some = (shown, total) => [
  shown.map((item, at) => [at ? ", " : "", item]),
  total > shown.length && ` and ${total - shown.length} more`,
];

const rootCause = ({ message, object, advice }) => [
  h("strong", {}, message),
  object && quiet(object),
  advice && h("code", {}, advice),
];

function groupBy(all, keysOf) {
  const groups = new Map();
  for (const item of all) for (const key of keysOf(item)) groups.get(key)?.push(item) ?? groups.set(key, [item]);
  return [...groups];
}

function cells(sites, areNamed) {
  const cell = ({ namespace, name, state }, at) => {
    const [[tone, sign], words] = [look(state), `${name}: ${state}`];
    const attributes = {
      class: tone,
      href: address("site", namespace, name),
      title: words,
      "aria-label": words,
      tabindex: at ? -1 : 0,
    };
    return h("a", attributes, areNamed ? `${sign} ${name}` : sign);
  };
  return h("div", { class: areNamed ? "cells named" : "cells" }, sites.map(cell));
}

function choice(query, name, title, none, options) {
  const chosen = query.get(name);
  const option = (value) => h("option", { selected: value === chosen }, value);
  return h(
    "label",
    {},
    title,
    h(
      "select",
      { name },
      h("option", { value: "" }, none),
      [...new Set([...options, chosen])].filter(Boolean).sort().map(option),
    ),
  );
}

const functions = (all, none) =>
  table(
    ["Function", "State", "Since", "Message"],
    all.map((row) => [link("function", row), badge(row.state), ago(row.since), row.message]),
    none,
  );

function fleet({ sites, causes, elsewhere }, query) {
  const all = sites.map((site) =>
    site.failing && site.state === "Ready" ? { ...site, state: "Function failing" } : site,
  );
  const [state, key, cause] = ["state", "group", "cause"].map((name) => query.get(name));
  const words = (query.get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const text = (site) =>
    [`${site.namespace}/${site.name}`, ...Object.entries(site.labels).map((pair) => pair.join("="))]
      .join(" ")
      .toLowerCase();
  const shown = all.filter(
    (site) =>
      (!state || site.state === state) &&
      (!cause || site.causes.some((at) => causes[at].key === cause)) &&
      words.every((word) => text(site).includes(word)),
  );
  const narrowed = (name, value) => `/?${new URLSearchParams({ ...Object.fromEntries(query), [name]: value })}`;
  const countsByState = (sites) =>
    groupBy(sites, (site) => [site.state])
      .sort()
      .map(([state, members]) =>
        h("a", { href: narrowed("state", state) }, badge(state, `${members.length.toLocaleString("en")} ${state}`)),
      );
  const failures = groupBy(shown, (site) => site.causes).sort((a, b) => b[1].length - a[1].length);
  const failureRow = ([at, members]) => [
    h("a", { href: narrowed("cause", causes[at].key) }, count(members.length, "site")),
    rootCause(causes[at]),
    some(
      members.slice(0, 4).map((site) => link("site", site)),
      members.length,
    ),
  ];
  const groupOf = (site) =>
    !key
      ? `Namespace ${site.namespace}`
      : Object.hasOwn(site.labels, key)
        ? `${key}=${site.labels[key]}`
        : `Without ${key}`;
  const group = ([name, members]) =>
    h(
      "section",
      { class: "group" },
      h("h3", {}, name, h("small", {}, count(members.length, "site"))),
      cells(members, shown.length <= 200),
    );
  return [
    h(
      "h1",
      {},
      "Fleet",
      h(
        "small",
        {},
        shown.length < all.length && `${shown.length.toLocaleString("en")} of `,
        count(all.length, "site"),
      ),
    ),
    h(
      "search",
      {},
      h(
        "label",
        {},
        "Search",
        h("input", { name: "q", type: "search", placeholder: "Name or label (/)", value: query.get("q") }),
      ),
      choice(
        query,
        "state",
        "State",
        "Any",
        all.map((site) => site.state),
      ),
      choice(
        query,
        "group",
        "Group by",
        "Namespace",
        all.flatMap((site) => Object.keys(site.labels)),
      ),
      query.size > 0 && h("a", { href: "/" }, "Clear"),
    ),
    h("p", { class: "row" }, countsByState(shown)),
    section(
      "Failures, by cause",
      table(["Affects", "Cause", "Sites"], failures.slice(0, 10).map(failureRow), "None."),
      failures.length > 10 &&
        quiet(`And ${count(failures.length - 10, "rarer cause")}. Narrow the search to see them.`),
    ),
    section(
      "Sites",
      shown.length
        ? groupBy(shown, (site) => [groupOf(site)])
            .sort(([a], [b]) => a.localeCompare(b))
            .map(group)
        : quiet(all.length ? "No site matches." : "There are none yet. `farside site attach` adds a cluster."),
    ),
    elsewhere.length > 0 && section("Functions at no site", functions(elsewhere)),
  ];
}

function timeline({ spec, status, progress, isLive, waitingFor }, stages) {
  const passed = new Map(progress.stages.map((record) => [record.stage, record]));
  const next = stages.find((stage) => !passed.has(stage));
  const step = (stage) => {
    const record = passed.get(stage);
    const [state, note] = record
      ? [
          "Succeeded",
          record.startedAt ? span((new Date(record.finishedAt) - new Date(record.startedAt)) / 1000) : "done",
        ]
      : progress.blockage?.stage === stage
        ? ["Blocked", "blocked"]
        : !isLive
          ? [null, "not known"]
          : stage === next
            ? ["Running", "now"]
            : ["Waiting", "to come"];
    return h(
      "li",
      { class: look(state)[0] },
      `${look(state)[1]} ${stage.replace(/\B([A-Z])/g, " $1")}`,
      h("small", {}, note),
    );
  };
  return [
    h(
      "h3",
      {},
      `${status.node ?? spec.facts.hostname} to ${progress.release}`,
      h(
        "small",
        {},
        "set out ",
        ago(progress.startedAt),
        isLive ? "; as the node says now" : "; as last stored, for the node cannot be asked",
      ),
    ),
    h("ol", { class: "timeline" }, stages.map(step)),
    (progress.blockage || waitingFor) && h("p", {}, progress.blockage?.message ?? waitingFor),
  ];
}

function site({ summary, since, labels, upgrade, stages, nodes, functions: all, products }) {
  const node = ({ spec: { facts, registeredAt }, status }) => {
    const ready = status.conditions?.find((condition) => condition.type === "Ready");
    return [
      status.node ?? facts.hostname,
      badge(since && ready?.reason),
      ago(ready?.lastTransitionTime),
      status.role,
      status.versions?.kubelet,
      [
        facts.cpus > 0 && `${facts.address}, ${facts.cpus} CPUs, ${(facts.memoryBytes / 2 ** 30).toFixed(1)} GiB, `,
        ago(registeredAt),
      ],
      ready?.message,
    ];
  };
  const product = ({ name, version, checks, findings }) => [
    h("h3", {}, name, h("small", {}, version)),
    h(
      "p",
      { class: "row" },
      Object.entries(checks).map(([check, outcome]) => badge(outcome, `${outcome} ${check}`)),
    ),
    table(
      ["Finding", "Holds", "Since", "Message"],
      findings.map((condition) => [
        condition.type,
        badge(condition.status),
        ago(condition.lastTransitionTime),
        condition.message,
      ]),
    ),
  ];
  const moving = nodes.filter((member) => member.progress);
  return [
    h("h1", {}, summary.name, badge(summary.state), h("small", {}, since && ["changed ", ago(since)])),
    h("p", {}, summary.message, summary.lastContact && [" (", ago(summary.lastContact), ")"]),
    quiet(
      [
        summary.namespace,
        summary.mode,
        summary.release && `Release ${summary.release}`,
        ...Object.entries(labels).map((pair) => pair.join("=")),
      ]
        .filter(Boolean)
        .join(" · "),
      " · ",
      h("a", { href: address("telemetry", summary.namespace, summary.name) }, "Telemetry"),
    ),
    section(
      "Nodes",
      table(
        ["Node", "State", "Since", "Role", "Kubelet", "As it registered", "Message"],
        nodes.map(node),
        "None has registered.",
      ),
    ),
    moving.length > 0 &&
      section(
        upgrade ? `Upgrade to ${upgrade.release}` : "Last install or upgrade",
        moving.map((member) => timeline(member, stages)),
      ),
    section("Functions", functions(all, "None runs here.")),
    section(
      "Products and discovery",
      products.unread
        ? quiet(`Not known: ${products.unread}`)
        : products.read.length
          ? products.read.map(product)
          : quiet("It has no product."),
    ),
  ];
}

function why(finding, _query, _namespace, name) {
  const tree = ({ object, state, message, detail, causes }) =>
    h(
      "li",
      {},
      h("div", { class: "row" }, badge(state), h("strong", {}, object)),
      h("p", {}, message === finding.rootCause?.message ? "This is the root cause." : message),
      detail && h("pre", { tabindex: 0 }, detail),
      causes.length > 0 && h("ul", {}, causes.map(tree)),
    );
  return [
    h("h1", {}, name, badge(finding.state)),
    finding.rootCause && h("div", {}, rootCause(finding.rootCause)),
    quiet("Assessed now, with your own rights. The likeliest cause comes first."),
    h("ul", { class: "tree" }, tree(finding)),
  ];
}

const COUNTS = [
  ["succeeded", "Succeeded"],
  ["undone", "Undone"],
  ["inProgress", "In progress"],
  ["failed", "Failed"],
  ["pending", "Waiting"],
  ["unreachable", null],
  ["skipped", "SKIP"],
];
const counts = ({ counts }) =>
  h(
    "p",
    { class: "row" },
    COUNTS.filter(([key]) => counts[key]).map(([key, state]) =>
      badge(state, `${counts[key]} ${key.replace("P", " p")}`),
    ),
  );

const rollouts = (all) => [
  h("h1", {}, "Rollouts"),
  table(
    ["Rollout", "Carries", "Phase", "Sites", "Made", "Message"],
    all.map((row) => [
      link("rollout", row),
      row.carries,
      badge(row.status.phase),
      counts(row.status),
      ago(row.born),
      row.message,
    ]),
    "There are none yet. A change to an AppSet starts one.",
  ),
];

function rollout({ namespace, name, carries, born, message, status, waves, actions }) {
  const button = (action) =>
    h(
      "button",
      { "data-action": address("rollout", namespace, name, action, status.wave).slice(1) },
      action[0].toUpperCase() + action.slice(1),
    );
  const wave = ({ sites, count: most, percent, approval }, at) =>
    h(
      "section",
      { class: "group" },
      h(
        "h3",
        {},
        at === 0 ? "Canaries" : at === waves.length - 1 ? "The rest" : `Wave ${at}`,
        h(
          "small",
          {},
          [
            most != null && count(most, "site"),
            percent != null && `${percent}%`,
            approval && "needs approval",
            at === status.wave && "the present wave",
          ]
            .filter(Boolean)
            .join(", "),
        ),
      ),
      sites.length
        ? cells(
            sites.map((site) => ({ ...site, namespace })),
            sites.length <= 200,
          )
        : quiet("It has started no site."),
    );
  const causes = (title, all) =>
    all?.length > 0 &&
    section(
      title,
      table(
        ["Cause", "Sites"],
        all.map((cause) => [
          cause.message,
          some(
            cause.sites.map((name) => link("site", { namespace, name })),
            cause.count,
          ),
        ]),
      ),
    );
  return [
    h("h1", {}, name, badge(status.phase)),
    h("p", {}, message),
    quiet(`${carries} · made `, ago(born)),
    counts(status),
    h("p", { class: "row" }, actions.map(button)),
    section("Waves", waves.map(wave)),
    causes(
      "Failures",
      status.failures?.filter((cause) => !message.startsWith(cause.message)),
    ),
    causes("Waits", status.waits),
  ];
}

function telemetry({ overview: { read, unread }, sites }, _query, namespace, name) {
  const fullName = (resource) => `${resource.namespace}/${resource.name}`;
  const summaries = (kind, all) =>
    all.map((resource) => [
      kind,
      fullName(resource),
      badge(resource.ready ? "Ready" : "Not Ready"),
      String(resource.targets),
      resource.message,
    ]);
  const pod = (collector) =>
    h(
      "section",
      { class: "group" },
      h(
        "h3",
        {},
        fullName(collector),
        h("small", {}, count(collector.ready.length + Object.keys(collector.failing).length, "target")),
      ),
      h(
        "p",
        { class: "row" },
        Object.keys(collector.failing).map((name) => badge("Failed", name)),
        collector.ready.map((name) => badge("Ready", name)),
      ),
    );
  return [
    h(
      "h1",
      {},
      "Telemetry",
      h("small", {}, name ? ["at ", link("site", { namespace, name })] : "on the hub's own cluster"),
    ),
    h(
      "search",
      {},
      h(
        "label",
        {},
        "Site",
        h("input", { name: "site", list: "sites", placeholder: "namespace/name (/)" }),
        h(
          "datalist",
          { id: "sites" },
          sites.map((value) => h("option", { value })),
        ),
      ),
      sites.length <= 12 && sites.map((site) => h("a", { href: address("telemetry", ...site.split("/")) }, site)),
    ),
    unread
      ? quiet(`Not known: ${unread}`)
      : [
          section(
            "Failing targets",
            table(
              ["Target", "Collector", "Cause"],
              [
                ...read.pods.flatMap((collector) =>
                  Object.entries(collector.failing).map(([target, cause]) => [
                    badge("Failed", target),
                    fullName(collector),
                    cause,
                  ]),
                ),
                ...read.uncollected.map((target) => [badge("WARN", target), "", "No collector has it"]),
              ],
              "None.",
            ),
          ),
          section("Collectors", read.pods.length ? read.pods.map(pod) : quiet("None has a target.")),
          section(
            "Resources",
            table(
              ["Kind", "Name", "State", "Targets", "Message"],
              [
                ...summaries("Cluster", read.clusters),
                ...summaries("Pipeline", read.pipelines),
                ...summaries("TargetSource", read.sources),
              ],
              "There are none here.",
            ),
          ),
        ],
  ];
}

export const pages = { fleet, site, function: why, rollouts, rollout, telemetry };
