// The site's search. It takes the place of the theme's web worker, which browsers do not start from
// a file:// page, and which reads the dashes of `--good-label` as "without this word".
// The theme fetches a script from a CDN unless it is given one with "iframe-worker" in its path.
(() => {
  const COMMON = new Set(
    ("a an and are as at be by can do does for from how i if in is it me my of on or should that " +
      "the this to use want what when where which why with you your").split(" "),
  );

  /** One form for "resumes" and "resuming", and for British and American spellings. */
  const stem = (word) =>
    word
      .replace(/(?<=\w{3})iz(?=[aei])/, "is")
      .replace(/(?<=\w{3})our/, "or")
      .replace(/(?<=\w{2})ies$/, "y")
      .replace(/(?<=\w{2}[^s])s$/, "")
      .replace(/(?<=\w{3})(ing|ed|e)$/, "")
      .replace(/(?<=\w{4})ion$/, "")
      .replace(/([a-z])\1$/, "$1");

  /** Each word, and for `train_path` or "fine-tune" also the words joined. */
  const termsOf = (text) =>
    (text.toLowerCase().match(/[\p{L}\d]+(?:[-_][\p{L}\d]+)*/gu) ?? [])
      .flatMap((name) => (/[-_]/.test(name) ? [...name.split(/[-_]/), name.replace(/[-_]/g, "")] : name))
      .filter((word) => !COMMON.has(word))
      .map(stem);

  /** The text without its tags. It stays escaped, so it can be shown as HTML. */
  const plain = (html) => html.replace(/<\/?code>/g, "").replace(/<[^>]*>/g, " ").replace(/\s+/g, " ");
  const words = (text) => text.replace(/&#?\w+;/g, " ");

  function indexed(docs) {
    const pages = new Map(docs.map((doc) => [doc.location, doc]));
    return docs.map((doc) => {
      const page = pages.get(doc.location.split("#")[0]);
      const [title, text] = [plain(doc.title).trim(), plain(doc.text)];
      const body = termsOf(words(text));
      const counts = new Map();
      for (const term of body) counts.set(term, (counts.get(term) ?? 0) + 1);
      const [heading, above] = [title, plain(page.title)].map((each) => termsOf(words(each)));
      const sequence = ` ${heading.join(" ")} | ${body.join(" ")} `;
      const boost = doc.boost ?? page.boost ?? 1;
      const { location } = doc;
      return { location, page, title, text, counts, heading, above, sequence, boost, size: body.length };
    });
  }

  /** BM25's weight of a term in a section, and more for one in its heading or its page's title. */
  function weight(section, term) {
    const count = section.counts.get(term) ?? 0;
    const inText = (2.2 * count) / (count + 0.6 + section.size / 150);
    return inText + 1.5 * section.heading.includes(term) + 0.5 * section.above.includes(term);
  }

  /** A word that the manual lacks may be the start of one, as it is while it is being typed. */
  function completed(sections, term) {
    if (sections.some((section) => weight(section, term))) return term;
    const longer = sections.flatMap(({ counts, heading }) =>
      [...counts.keys(), ...heading].filter((each) => each.startsWith(term)),
    );
    return longer.sort((a, b) => a.length - b.length)[0] ?? term;
  }

  function ranked(sections, query, terms) {
    const weights = terms.map((term) => sections.map((section) => weight(section, term)));
    const rarity = weights.map((row) => Math.log(1 + sections.length / (1 + row.filter(Boolean).length)));
    const total = rarity.reduce((a, b) => a + b, 0);
    const isName = /^\S*[-_.]\S+$|^solo \w+$/.test(query);
    const scored = sections.map((section, n) => {
      let [score, covered] = [0, 0];
      terms.forEach((term, t) => {
        score += rarity[t] * weights[t][n];
        covered += rarity[t] * (weights[t][n] > 0);
        if (t && section.sequence.includes(` ${terms[t - 1]} ${term} `)) score += rarity[t];
      });
      score *= section.boost * (covered / (total || 1));
      // A key, flag or function that is asked for by name comes first, and then what mentions it.
      const title = section.title.toLowerCase();
      if (isName && title === query) score += 3000;
      else if (isName && (title.endsWith(`.${query}`) || title === `--${query}`)) score += 2000;
      else if (isName && score && section.text.toLowerCase().includes(query)) score *= 2;
      return { section, score };
    });
    return scored.filter(({ score }) => score > 0).sort((a, b) => b.score - a.score);
  }

  const matches = (word, terms) => termsOf(word).some((term) => terms.includes(term));
  const marked = (text, terms) =>
    text.replace(/&#?\w+;|[\p{L}\d]+/gu, (word) =>
      word[0] !== "&" && matches(word, terms) ? `<mark>${word}</mark>` : word,
    );

  /** The 40 words of a section that hold the most of the terms. */
  function excerpt(text, terms) {
    const all = text.trim().split(" ");
    const found = all.map((word) => termsOf(word).filter((term) => terms.includes(term)));
    const count = (start) => new Set(found.slice(start, start + 30).flat()).size;
    const best = found.reduce((at, here, n) => (here.length && count(n) > count(at) ? n : at), 0);
    const start = Math.max(0, best - 8);
    const shown = all.slice(start, start + 40).join(" ");
    return `<p>${start ? "… " : ""}${marked(shown, terms)}${start + 40 < all.length ? " …" : ""}</p>`;
  }

  /** What the theme shows: for each page its best sections, and the page itself. */
  function search(sections, typed) {
    const query = typed.trim().toLowerCase();
    const terms = [...new Set(termsOf(query).map((term) => completed(sections, term)))];
    const groups = new Map();
    for (const { section, score } of ranked(sections, query, terms).slice(0, 60)) {
      const [title, text] = [marked(section.title, terms), excerpt(section.text, terms)];
      if (!groups.has(section.page)) groups.set(section.page, []);
      groups.get(section.page).push({ location: section.location, title, text, score, terms: {} });
    }
    return [...groups].map(([{ location, title }, found]) =>
      found.some((each) => each.location === location)
        ? found
        : [...found, { location, title, text: "", score: 0, terms: {} }],
    );
  }

  const [SETUP, READY, QUERY, RESULT] = [0, 1, 2, 3]; // the theme's messages

  window.Worker = class extends EventTarget {
    postMessage({ type, data }) {
      if (type === SETUP) {
        this.docs = data.docs;
        this.answer({ type: READY });
      } else if (type === QUERY) {
        const items = data.trim() ? search((this.sections ??= indexed(this.docs)), data) : [];
        this.answer({ type: RESULT, data: { items } });
      }
    }

    answer(data) {
      setTimeout(() => this.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
})();
