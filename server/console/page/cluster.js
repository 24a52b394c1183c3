// The cluster page: the nodes, and a stream's partitions on the map.

import { ask } from "./api.js";
import { catalog } from "./catalog.js";
import { $, COLOURS, key, offer, table, update } from "./dom.js";
import { feature, setFeatures } from "./map.js";
import { literal } from "./sql.js";

const colourOf = (node) => COLOURS[(node - 1) % COLOURS.length];

export async function refreshCluster() {
  const nodes = await ask("SELECT id, role, state, rows, round(load) FROM star.nodes ORDER BY 1");
  update($("nodes"), table(["Node", "Role", "State", "Rows", "Load"], nodes.map(([id, ...rest]) => [key(colourOf(id), String(id)), ...rest])));
  offer($("partitioned"), catalog.streams.map(({ name }) => name));
  const cells = await ask(`SELECT cell, node, moving_to::text, rows, round(load) FROM star.partitions
    WHERE stream = ${literal($("partitioned").value)} AND cell IS NOT NULL`);
  const most = Math.max(1, ...cells.map((cell) => cell[4]));
  const isMoving = (to) => to !== null && to !== "{}";
  const draw = ([cell, node, to, rows, load]) => feature(cell, { colour: colourOf(node), share: load / most, moving: isMoving(to), node, rows, load });
  setFeatures("cells", cells.map(draw));
  const moving = cells.filter(([, , to]) => isMoving(to)).length;
  $("partitions").textContent = nodes.length > 1 ? `${cells.length} cells, ${moving} moving.` : "One node holds everything. Add another with stardb serve --join.";
}
