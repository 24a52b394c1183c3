// An editor for SQL, on CodeMirror.

import { acceptCompletion, autocompletion, completionStatus, ifNotIn, moveCompletionSelection, selectedCompletion } from "@codemirror/autocomplete";
import { defaultKeymap, history, historyKeymap, insertNewlineKeepIndent } from "@codemirror/commands";
import { PostgreSQL, SQLDialect } from "@codemirror/lang-sql";
import { HighlightStyle, bracketMatching, syntaxHighlighting } from "@codemirror/language";
import { EditorState, StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView, keymap, tooltips } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { ask } from "./api.js";
import { catalog } from "./catalog.js";
import { name } from "./sql.js";

const STAR_WORDS = "INSIDE CONTAINS MATCHES AFTER BEFORE SYNC STREAM REGION CONTINUOUS QUERY SLIDE RANGE SOURCE SINK WEBHOOK KAFKA MQTT LISTEN".split(" ");
const STAR_FUNCTIONS = "Istream Dstream Rstream TopK crossings".split(" ");
const SQL_WORDS = `SELECT DISTINCT FROM JOIN LEFT USING WHERE AND BETWEEN LIKE EXISTS GROUP HAVING ORDER DESC LIMIT OFFSET UNION WITH CASE WHEN THEN
  ELSE FILTER OVER PARTITION ROWS INTERVAL INSERT INTO VALUES UPDATE DELETE RETURNING CREATE REPLACE ALTER DROP TABLE VIEW EXPLAIN ANALYZE`.split(/\s+/);
const dialect = SQLDialect.define({ ...PostgreSQL.spec, keywords: `${PostgreSQL.spec.keywords} ${STAR_WORDS.join(" ").toLowerCase()}` });
const colours = HighlightStyle.define([
  { tag: tags.keyword, color: "#7aa2ff" },
  { tag: tags.string, color: "#8be08b" },
  { tag: [tags.number, tags.bool, tags.null], color: "#ffc857" },
  { tag: tags.typeName, color: "#b69cff" },
  { tag: tags.comment, color: "#9aa6c4" },
]);
let functionNames = [];

/** Reads the names of the server's functions, for completion. */
export async function readFunctions() {
  functionNames = (await ask("SELECT DISTINCT proname::text FROM pg_proc ORDER BY 1")).flat();
}

/** The columns of the relations that the SQL names come first. After `x.` there are only columns. */
function complete(context) {
  const word = context.matchBefore(/\w*/);
  const isAfterDot = context.state.sliceDoc(word.from - 1, word.from) === ".";
  if (/^\d/.test(word.text) || (!word.text && !isAfterDot && !context.explicit)) return null;
  const sql = context.state.doc.toString().toLowerCase();
  const named = [...catalog.relations].filter(([relation]) => sql.includes(relation.toLowerCase()));
  const columns = (named.length ? named : [...catalog.relations]).flatMap(([, own]) => own);
  const options = columns.map((column) => ({ label: column.name, apply: name(column.name), detail: column.type, boost: 3 }));
  if (!isAfterDot) {
    options.push(...[...catalog.relations.keys(), ...catalog.queries].map((label) => ({ label, apply: name(label), boost: 2 })));
    options.push(...[...STAR_WORDS, ...SQL_WORDS].map((label) => ({ label, boost: 1 })));
    options.push(...[...STAR_FUNCTIONS, ...functionNames].map((label) => ({ label, detail: "()" })));
  }
  return { from: word.from, options, validFor: /^\w*$/ };
}

/** Tab takes the chosen completion, or else the first. Without any it leaves the editor, as elsewhere. */
function takeCompletion(view) {
  if (completionStatus(view.state) !== "active") return false;
  if (!selectedCompletion(view.state)) moveCompletionSelection(true)(view);
  return acceptCompletion(view);
}

const setMark = StateEffect.define();

/** The place of an error, until the next edit. */
const errorMark = StateField.define({
  create: () => Decoration.none,
  update: (marks, change) => change.effects.find((effect) => effect.is(setMark))?.value ?? (change.docChanged ? Decoration.none : marks),
  provide: (field) => EditorView.decorations.from(field),
});

export class Editor {
  #view;

  /** `submit` is called for Ctrl+Enter, and `changed` after each edit. */
  constructor(parent, { submit, changed = () => {} }) {
    const keys = [
      { key: "Mod-Enter", run: () => (submit(), true) },
      { key: "Tab", run: takeCompletion },
      { key: "Enter", run: insertNewlineKeepIndent },
    ];
    const extensions = [
      keymap.of([...keys, ...defaultKeymap, ...historyKeymap]),
      history(),
      dialect,
      syntaxHighlighting(colours),
      bracketMatching(),
      autocompletion({ override: [ifNotIn(["String", "LineComment", "BlockComment"], complete)], selectOnOpen: false, icons: false, interactionDelay: 0 }),
      tooltips({ position: "fixed" }),
      errorMark,
      EditorView.lineWrapping,
      EditorView.darkTheme.of(true),
      EditorView.contentAttributes.of({ "aria-label": "SQL" }),
      EditorView.updateListener.of((update) => update.docChanged && changed()),
    ];
    this.#view = new EditorView({ parent, state: EditorState.create({ extensions }) });
  }

  get sql() {
    return this.#view.state.doc.toString();
  }

  set sql(text) {
    if (text !== this.sql) this.#view.dispatch({ changes: { from: 0, to: this.#view.state.doc.length, insert: text } });
  }

  /** Marks the word at an error's position, which counts characters from 1, and gives its line. No position clears the mark. */
  mark(position) {
    if (!(position > 0) || !this.sql.trim()) return void this.#view.dispatch({ effects: setMark.of(Decoration.none) });
    const offset = [...this.sql].slice(0, position - 1).join("").length;
    const from = Math.min(offset, this.sql.trimEnd().length - 1);
    const [word] = this.sql.slice(from).match(/^[\p{L}\p{N}_]+|^'[^']*'|^"[^"]*"|^./su);
    const marks = Decoration.set(Decoration.mark({ tagName: "mark" }).range(from, from + word.length));
    this.#view.dispatch({ effects: [setMark.of(marks), EditorView.scrollIntoView(from)] });
    return this.#view.state.doc.lineAt(from).number;
  }

  focus() {
    this.#view.focus();
  }
}
