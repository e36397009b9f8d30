//! `plait devices`, and how other commands name their device.

use anyhow::Result;
use plait_engine::{Gpu, Instructions, Setup, Survey};

use crate::terminal::{self, note, row, size};

pub fn main() -> Result<()> {
    let Survey { gpus, notes } = Survey::new();
    let first_real = gpus.iter().position(|gpu| !gpu.is_software);
    let mut rows = vec![row!["device", "name", "driver", "free", "memory", "remarks"]];
    for (index, gpu) in gpus.iter().enumerate() {
        let (free, total) = (size(gpu.free_bytes), size(gpu.total_bytes));
        let remarks = remarks(gpu, Some(index) == first_real);
        rows.push(row![gpu.device, gpu.name, gpu.driver, free, total, remarks]);
    }
    let remark = if first_real.is_none() { DEFAULT } else { "" };
    rows.push(row!["cpu", Instructions::best(), "", "", "", remark]);
    terminal::print_table(&rows)?;
    notes.iter().for_each(|text| note(format_args!("note: {text}")));
    Ok(())
}

const DEFAULT: &str = "the default";

fn remarks(gpu: &Gpu, is_default: bool) -> String {
    let remarks = [
        (is_default, DEFAULT),
        (gpu.is_software, "software, used only when asked for"),
        (gpu.shares_memory && !gpu.is_software, "shares main memory"),
        (gpu.has_matrix_units, "matrix units"),
    ];
    let true_ones = remarks.into_iter().filter_map(|(is_true, remark)| is_true.then_some(remark));
    true_ones.collect::<Vec<_>>().join(", ")
}

/// What computes.
pub fn describe(setup: &Setup) -> String {
    match setup.gpu() {
        Some(gpu) => format!("{}, {}", gpu.device, gpu.name),
        None => format!("cpu, {} threads, {}", setup.threads(), setup.instructions()),
    }
}

/// What a GPU leaves to the CPU, if anything.
pub fn describe_hosted(setup: &Setup) -> Option<String> {
    setup.hosted().map(|hosted| format!("{hosted} ({})", size(setup.hosted_bytes())))
}
