// Keeps a page up to date while the server marks it as live. Only the parts that changed are replaced.
"use strict";
{
  const INTERVAL_MS = 1000;
  const LONGEST_MS = 30000;
  const page = document.getElementById("q-parts");
  const offline = document.getElementById("q-offline");
  const sent = new WeakMap(); // Each part's HTML as the server wrote it, before the reader unfolded anything.

  const remember = (parent) => {
    for (const part of parent.children) {
      sent.set(part, part.outerHTML);
      if ("parts" in part.dataset) remember(part);
    }
  };

  const isSelected = (part) => {
    const selection = getSelection();
    return !selection.isCollapsed && selection.containsNode(part, true);
  };

  const replace = (old, fresh) => {
    const active = old.contains(document.activeElement) ? document.activeElement : null;
    for (const details of old.querySelectorAll("details[id]")) {
      const twin = fresh.querySelector(`#${CSS.escape(details.id)}`);
      if (twin) twin.open = details.open;
    }
    old.replaceWith(fresh);
    const isTwin = (one) => (active.id ? one.id === active.id : one.href === active.href);
    if (active) [...fresh.querySelectorAll("a, summary")].find(isTwin)?.focus({ preventScroll: true });
  };

  // Returns false if a part was left as it was, because the reader has text selected in it.
  const merge = (parent, source) => {
    const parts = [...source.children];
    const ids = new Set(parts.map((part) => part.id));
    const known = new Map([...parent.children].map((part) => [part.id, part]));
    for (const [id, old] of known) if (!ids.has(id)) old.remove();
    let whole = true;
    parts.forEach((fresh, place) => {
      const old = known.get(fresh.id);
      if (!old) parent.insertBefore(fresh, parent.children[place] ?? null);
      else if (parent.children[place] !== old) parent.insertBefore(old, parent.children[place]);
      if (!old || "unchanged" in fresh.dataset || sent.get(old) === sent.get(fresh)) return;
      if ("parts" in fresh.dataset) {
        sent.delete(old);
        whole = merge(old, fresh) && whole;
      } else if (isSelected(old)) whole = false;
      else replace(old, fresh);
    });
    return whole;
  };

  // Returns whether to ask again.
  const refresh = async () => {
    const revision = page.querySelector("[data-revision]")?.dataset.revision ?? "";
    const options = { headers: { "X-Queuety-Revision": revision }, redirect: "manual" };
    const response = await fetch(page.dataset.liveUrl + location.search, options);
    if (response.status >= 500) throw new Error(response.statusText);
    offline.hidden = response.ok;
    if (!response.ok) return false; // It was deleted, or the reader was logged out.
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("q-parts");
    remember(fresh);
    return !merge(page, fresh) || "liveUrl" in fresh.dataset;
  };

  const poll = async (wait) => {
    const began = performance.now();
    try {
      if (!document.hidden && !(await refresh())) return delete page.dataset.liveUrl;
      wait = Math.max(INTERVAL_MS, 4 * (performance.now() - began)); // A slow server is asked less often.
    } catch {
      offline.hidden = false;
      wait *= 2;
    }
    wait = Math.min(wait, LONGEST_MS);
    setTimeout(poll, wait, wait);
  };

  remember(page);
  setTimeout(poll, INTERVAL_MS, INTERVAL_MS);
}
