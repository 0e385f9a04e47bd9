// Behaviour that a labelling configuration cannot express. It acts only on pages that contain `.curator`.
(() => {
  const RETRY_MS = 2000;
  const POLL_MS = 3000;
  const UPDATE_MS = 200;
  const GATEWAY_ERRORS = [502, 503, 504];
  const CONTEXT_PLAYERS = { c: ".turns", s: ".side" };
  const VISITOR_KEYS = [" ", "e", "c", "s", "Tab", "Escape"];

  const sendRequest = window.fetch.bind(window);
  const findElement = (selector) => document.querySelector(`.curator ${selector}`);
  const getBaseUrl = () => location.pathname.replace(/\/projects\/.*/, "");
  const getWaveform = (name) => window.Htx?.annotationStore?.selected?.names.get(name)?._ws;
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  let isCuratorProject = false; // stays true while the editor shows its spinner instead of `.curator`
  let observedWaveform = null;
  let waitingTaskId = null;
  let nextPollTime = 0;
  let retryCount = 0; // requests that are being retried

  document.documentElement.classList.add("curator-extension");

  // Label Studio discards an answer whose request fails. Repeat the request until the server is back.
  const banner = Object.assign(document.createElement("div"), {
    textContent: "Label Studio is not responding. Keep this page open: your answer is sent as soon as it is back.",
    role: "alert",
    style: "position:fixed;inset:0 0 auto;z-index:99999;padding:14px;text-align:center;background:#E69F00;color:#000",
  });

  async function tryRequest(url, options) {
    try {
      const response = await sendRequest(url, options);
      return GATEWAY_ERRORS.includes(response.status) ? null : response;
    } catch (error) {
      if (error.name === "AbortError") throw error;
      return null;
    }
  }

  async function retryRequest(url, options) {
    retryCount += 1;
    document.body.append(banner);
    try {
      for (;;) {
        await sleep(RETRY_MS);
        const response = await tryRequest(url, options);
        if (response) return response;
      }
    } finally {
      retryCount -= 1;
      if (!retryCount) banner.remove();
    }
  }

  window.fetch = async (url, options) => {
    const path = new URL(url, location.href).pathname;
    if (!isCuratorProject || !/\/api\/(tasks|annotations|drafts|dm|projects|label_links)\b/.test(path)) {
      return sendRequest(url, options);
    }
    const response = (await tryRequest(url, options)) ?? (await retryRequest(url, options));
    // The history's forward arrow leads to the waiting notice, which is deleted when new clips arrive.
    if (response.status === 404 && path.match(/\/api\/tasks\/(\d+)\/?$/)?.[1] === String(waitingTaskId)) {
      location.reload();
      return new Promise(() => {});
    }
    return response;
  };

  window.addEventListener("beforeunload", (event) => retryCount && event.preventDefault());

  // Leave the waiting notice when the queue has another task, but never while an earlier clip is open.
  async function checkForNextTask() {
    const response = await tryRequest(`${getBaseUrl()}/api${location.pathname.match(/\/projects\/\d+/)}/next/`);
    const hasChanged = response?.ok ? (await response.json()).id !== waitingTaskId : response?.status === 404;
    if (hasChanged && findElement(".waiting")) location.reload();
  }

  // Replace the link to the project list with a link to the user's queue, once that exists.
  async function resolveQueueLink(link) {
    const response = await tryRequest(`${getBaseUrl()}/api/projects/?include=id,label_config&page_size=1000`);
    const projects = response?.ok ? (await response.json()).results : [];
    const email = new TextEncoder().encode(document.querySelector(".lsf-menu-header__user")?.title);
    const hexEmail = Array.from(email, (byte) => byte.toString(16).padStart(2, "0")).join("");
    const marker = link.closest(".curator").className.match(/curator-[0-9a-f]+/);
    const findQueue = (role) => projects.find((project) => project.label_config?.includes(`${marker}-${role}"`));
    const personalQueue = findQueue(`for-${hexEmail}`);
    const queue = personalQueue ?? findQueue("shared");
    if (queue) link.href = `${getBaseUrl()}/projects/${queue.id}/data/${personalQueue ? "?labeling=1" : ""}`;
  }

  // Give the heatmap the waveform's zoom and scroll position.
  function alignHeatmap(waveform) {
    const scroll = waveform.visualizer.getScrollLeft();
    findElement(".heatmap")?.style.setProperty("transform", `scaleX(${waveform.zoom}) translateX(${-100 * scroll}%)`);
  }

  function updatePage() {
    isCuratorProject = /\/projects\/\d+\/data/.test(location.pathname) && (isCuratorProject || !!findElement(""));
    if (!findElement("")) return;
    const waveform = getWaveform("audio");
    if (waveform && waveform !== observedWaveform) {
      observedWaveform = waveform;
      waveform.on("frameDrawn", () => alignHeatmap(waveform));
      alignHeatmap(waveform);
    }
    const [waitingNotice, queueLink] = [findElement(".waiting"), findElement(".queue-link")];
    if (waitingNotice) waitingTaskId = window.Htx.task?.id;
    if ((waitingNotice || queueLink) && Date.now() > nextPollTime) {
      nextPollTime = Infinity;
      const request = waitingNotice ? checkForNextTask() : resolveQueueLink(queueLink);
      request.finally(() => (nextPollTime = Date.now() + POLL_MS));
    }
  }
  setInterval(updatePage, UPDATE_MS);

  // One player at a time.
  document.addEventListener(
    "play",
    ({ target }) => {
      if (!isCuratorProject) return;
      for (const waveform of ["audio", "excerpt"].map(getWaveform)) {
        if (waveform?.playing && waveform.media.audio?.el !== target) waveform.pause();
      }
      for (const player of document.querySelectorAll(".curator .context audio")) {
        if (player !== target) player.pause();
        player.blur(); // otherwise Space would control both this player and the clip's
      }
    },
    true,
  );

  window.addEventListener(
    "keydown",
    (event) => {
      const verdict = findElement(".verdict");
      if (!verdict || event.target.matches("input:not([type=radio]), textarea")) return;
      const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
      const player = !hasModifier && CONTEXT_PLAYERS[event.key] && findElement(CONTEXT_PLAYERS[event.key]);
      if (player) player.paused ? player.play() : player.pause();
      // The style sheet hides the choices from visitors and on notices. The editor's hotkeys would still work.
      if (player || !(verdict.offsetParent || (!hasModifier && VISITOR_KEYS.includes(event.key)))) {
        event.stopImmediatePropagation();
      }
    },
    true,
  );
})();
