// A list's search field, and its buttons for the next and the previous page.

import { button, element } from "./dom.js";

export const PAGE_ROWS = 25;

export class Pager {
  #search;
  #previous;
  #next;
  /** Where each page after the first starts, up to the one that is shown. */
  #starts = [];
  #nextStart;
  #newest = 0;

  /** `changed` is called when another page is wanted. */
  constructor(box, label, changed) {
    const turn = (starts) => {
      this.#starts = starts;
      this.#next.disabled = true;
      changed();
    };
    this.#search = element("input", { type: "search", placeholder: "Search", ariaLabel: `Search ${label}`, oninput: () => turn([]) });
    this.#previous = button("Previous", () => turn(this.#starts.slice(0, -1)), { disabled: true });
    this.#next = button("Next", () => turn([...this.#starts, this.#nextStart]), { disabled: true });
    box.replaceChildren(this.#search, this.#previous, this.#next);
  }

  get search() {
    return this.#search.value.trim();
  }

  /**
   * Gives the page's items, or null if another page has been asked for meanwhile. `read` gets the search, the page's start and
   * how many items to give at most. `startAfter` gets the page's last item and its start, and gives the start of the next.
   */
  async read(read, startAfter) {
    const turn = ++this.#newest;
    const start = this.#starts.at(-1);
    const items = await read(this.search, start, PAGE_ROWS + 1);
    if (turn !== this.#newest) return null;
    const page = items.slice(0, PAGE_ROWS);
    this.#nextStart = startAfter(page.at(-1), start);
    this.#next.disabled = items.length <= PAGE_ROWS;
    this.#previous.disabled = !this.#starts.length;
    return page;
  }
}
