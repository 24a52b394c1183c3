// The page of sources and sinks, and of the messages that could not be stored.

import { ask } from "./api.js";
import { $, button, element, empty, showError, table, update } from "./dom.js";
import { PAGE_ROWS, Pager } from "./pager.js";
import { literal, name } from "./sql.js";

const FIGURES = "system, relation, state, position, lag, lost, error";
const CONNECTORS = `(SELECT name, 'source' AS kind, ${FIGURES} FROM star.sources UNION ALL SELECT name, 'sink', ${FIGURES} FROM star.sinks) connectors`;
const HEADINGS = ["Name", "What it does", "State", "Position", "Lag", "Lost", "Error", ""];
const EXAMPLE = "CREATE SOURCE trackers INTO pings FROM MQTT 'mqtt://127.0.0.1' WITH (topic = 'fleet/+/gps')";
const refresh = () => refreshConnectors().catch((error) => showError($("connectors-error"), error));
const connectorPager = new Pager($("connector-pager"), "sources and sinks", refresh);
const rejectPager = new Pager($("reject-pager"), "messages", refresh);

/** A page of the rows that have the search in one of some columns. */
function readPage(pager, select, searched, order) {
  const read = (search, offset = 0, most) =>
    ask(`${select} WHERE strpos(lower(concat_ws(' ', ${searched})), lower(${literal(search)})) > 0 ORDER BY ${order} LIMIT ${most} OFFSET ${offset}`);
  return pager.read(read, (_, offset = 0) => offset + PAGE_ROWS);
}

function cells([connector, kind, system, relation, state, position, lag, lost, error]) {
  const action = state === "paused" ? "Resume" : "Pause";
  const alter = () => ask(`ALTER ${kind} ${name(connector)} ${action}`).then(refresh, (failure) => alert(failure.message));
  return [
    connector,
    kind === "source" ? `from ${system} into ${relation}` : `from ${relation} into ${system}`,
    state,
    position,
    lag ?? "",
    lost,
    element("span", { className: "fault" }, error ?? ""),
    button(action, alter, { ariaLabel: `${action} ${kind} ${connector}` }),
  ];
}

export async function refreshConnectors() {
  const [connectors, rejects] = await Promise.all([
    readPage(connectorPager, `SELECT * FROM ${CONNECTORS}`, "name, kind, system, relation, state, error", "name, kind"),
    readPage(rejectPager, "SELECT time, source, error, left(payload, 500) FROM star.rejects", "source, error, payload", "time DESC, 2, 3, 4"),
  ]);
  const none = connectorPager.search ? "None has that." : `No sources or sinks yet. They are made in SQL, as in:\n${EXAMPLE}`;
  if (connectors) update($("connector-list"), connectors.length ? table(HEADINGS, connectors.map(cells)) : empty(none));
  if (rejects) update($("reject-list"), rejects.length ? table(["Time", "Source", "Error", "Message"], rejects) : empty("None."));
}
