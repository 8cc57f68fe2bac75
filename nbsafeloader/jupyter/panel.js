// A page that is reloaded while a cell runs gets its widgets back only when that cell ends, and
// drops updates to its outputs. Until then, the panel's saved copy listens for its own updates,
// through the page's Jupyter server. It sends nothing.
(name, kernelId) => setTimeout(() => {
  const copy = document.querySelector(`.nbsl-copy.${name}`);
  const config = document.getElementById("jupyter-config-data");
  const isNeeded = () => copy.isConnected && !document.querySelector(`.jupyter-widgets.${name}`);
  if (!copy || !config || copy.dataset.isListening || !isNeeded()) return;
  copy.dataset.isListening = "true";

  const base = JSON.parse(config.textContent).baseUrl;
  const path = `${base}api/kernels/${kernelId}/channels?session_id=${name}-${Date.now()}`;
  const socket = new WebSocket(location.origin.replace("http", "ws") + path);
  const closeIfQuiet = () => setTimeout(() => socket.close(), 30 * 60 * 1000);
  let timer = closeIfQuiet();
  socket.onclose = () => copy.classList.add("nbsl-over");
  socket.onmessage = ({ data }) => {
    if (!isNeeded()) return socket.close();
    if (typeof data !== "string") return;
    const { content } = JSON.parse(data);
    if (content.execution_state === "restarting") return socket.close();
    if (content.transient?.display_id !== name) return;
    const update = document.createElement("template");
    update.innerHTML = content.data["text/html"];
    const fresh = update.content.querySelector(".nbsl-copy");
    fresh.querySelector("details").open = copy.querySelector("details").open;
    copy.replaceChildren(...fresh.children);
    copy.classList.remove("nbsl-over");
    clearTimeout(timer);
    timer = closeIfQuiet();
  };
}, 1000)
