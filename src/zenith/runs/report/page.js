// Shows the values under the pointer. The page is whole without it.
for (const plot of document.querySelectorAll(".plot")) {
  const lines = [...plot.querySelectorAll("g")].map((g) => ({ g, readings: JSON.parse(g.dataset.readings) }));
  const pointer = Object.assign(document.createElement("div"), { className: "pointer", hidden: true });
  const box = pointer.appendChild(document.createElement("div"));
  plot.append(pointer);
  plot.addEventListener("pointerleave", () => (pointer.hidden = true));
  plot.addEventListener("pointermove", (event) => {
    const frame = plot.getBoundingClientRect();
    const share = Math.min(1, Math.max(0, (event.clientX - frame.left) / frame.width));
    const distance = (reading) => Math.abs(reading[0] - share * plot.dataset.steps);
    box.replaceChildren(
      ...lines.map(({ g, readings }) => {
        const [step, value] = readings.reduce((a, b) => (distance(b) < distance(a) ? b : a));
        const row = document.createElement("p");
        const swatch = Object.assign(document.createElement("i"), { className: `swatch ${g.classList}` });
        const figure = Object.assign(document.createElement("b"), { textContent: value });
        row.append(swatch, figure, ` at step ${step.toLocaleString("en")} ${g.dataset.name}`);
        return row;
      }),
    );
    pointer.style.left = `${100 * share}%`;
    pointer.classList.toggle("flipped", share > 0.55);
    pointer.hidden = false;
  });
}
