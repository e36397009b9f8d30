//! `plait info` and `plait list`

use std::collections::BTreeMap;

use anyhow::Result;
use plait_engine::{Model, Setup, hub};

use crate::{
    devices,
    load::ModelArguments,
    terminal::{self, note, row, size},
};

pub fn describe(arguments: &ModelArguments) -> Result<()> {
    let model = arguments.open()?;
    let setup = Setup::closest(&model, &arguments.engine.options()?)?;
    let mut rows = vec![
        row!["model", model.path().display()],
        row!["family", model.family()],
        row!["files", size(model.checkpoint().file_bytes() as usize)],
        row!["layers", layers(&model)],
        row!["vocabulary", format!("{} tokens", model.vocabulary())],
        row!["own context", format!("{} tokens", model.context())],
        row![],
        row!["format", "weights", "size"],
    ];
    for (format, (weights, bytes)) in formats(&model) {
        rows.push(row![
            format!("  {format}"),
            format!("{:.2} M", weights as f64 / 1e6),
            size(bytes)
        ]);
    }
    let (context, cache) = (setup.context(), format!("{:?}", setup.cache()).to_lowercase());
    let streamed = if setup.streams_experts() { " (the experts stream from disk)" } else { "" };
    let verdict = if setup.check_memory().is_ok() { "fits" } else { "does not fit" };
    let (total, available) = (size(setup.total_bytes()), size(setup.available_bytes()));
    rows.extend([
        row![],
        row!["device", devices::describe(&setup)],
        row!["memory", format!("for a context of {context} tokens, cached in {cache}")],
        row!["  weights, buffers", format!("{}{streamed}", size(setup.weight_bytes()))],
        row!["  state", size(setup.state_bytes(context))],
        row!["  total", format!("{total}, which {verdict} in the {available} available")],
    ]);
    rows.extend(devices::describe_hosted(&setup).map(|hosted| row!["on the CPU", hosted]));
    setup.notes().iter().for_each(|text| note(format_args!("note: {text}")));
    Ok(terminal::print_table(&rows)?)
}

fn layers(model: &Model) -> String {
    let mut counts = BTreeMap::new();
    model.layers().iter().for_each(|kind| *counts.entry(kind).or_insert(0) += 1);
    let kinds: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} × {kind}")).collect();
    format!("{}: {}", model.layers().len(), kinds.join(", "))
}

/// The number and size of the matrices' weights in each format.
fn formats(model: &Model) -> BTreeMap<String, (usize, usize)> {
    let mut formats: BTreeMap<String, (usize, usize)> = BTreeMap::new();
    for matrix in model.matrices() {
        let (weights, bytes) = formats.entry(matrix.format().to_string()).or_default();
        *weights += matrix.rows() * matrix.columns();
        *bytes += matrix.bytes();
    }
    formats
}

pub fn list() -> Result<()> {
    let models = hub::list()?;
    if models.is_empty() {
        note("no models yet; `plait run ORG/NAME` downloads one");
    }
    let rows: Vec<_> = models.iter().map(|m| row![m.name, size(m.bytes as usize)]).collect();
    Ok(terminal::print_table(&rows)?)
}
