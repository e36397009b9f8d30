//! The launches of a pass.

use std::collections::HashMap;

use plait_plan::{DRAFT_STEP_ROWS, Plan, Result, Settings, Stage};
use rayon::prelude::*;

use crate::{
    Api,
    blueprint::{self, Blueprint},
    device::{Command, Device, KernelCache, Launch, LibraryProduct, Traits, Unit},
    graph::{Graph, Mode, Node, Part, Precision, Slot, Task},
    kernels::{
        Job, Setting, attention, commit, direct, products::Operands, recurrence, route, rows,
        select, staged, unpack,
    },
    trace::{Buffer, Kernel},
    weights::{
        Weights,
        layout::{STRIP, TILE},
    },
};

/// Which script a pass runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Part of the plan, for few rows: at most this power of two.
    Few(Part, usize),
    /// Its prefix, for many.
    Many(Mode),
    /// Writes a path through the last pass's draft to the state.
    Replay,
}

impl Kind {
    pub fn few(part: Part, rows: usize, traits: Traits) -> Self {
        // Without a matrix unit, a block takes at most eight rows.
        let rows = rows.next_power_of_two();
        Self::Few(part, if traits.unit == Unit::Open { rows } else { rows.min(8) })
    }

    pub fn graph(self, blueprint: &Blueprint) -> &Graph {
        let (part, mode) = match self {
            Self::Few(part, _) => (part, Mode::Few),
            Self::Many(mode) => (Part::Prefix, mode),
            Self::Replay => (Part::Whole, Mode::Few),
        };
        blueprint.graph(part, mode).expect("a program has a graph for each pass that it takes")
    }
}

enum Action<'a> {
    Launch(Job<'a>, Stage),
    Library(LibraryProduct),
    Host(usize),
}

fn actions(blueprint: &Blueprint, kind: Kind) -> Vec<Action<'_>> {
    let (setting, mut actions) = (blueprint.setting(kind.graph(blueprint)), Vec::new());
    let launch = |job| Action::Launch(job, Stage::Rest);
    match kind {
        Kind::Few(Part::Suffix, _) => actions.push(launch(commit::moves(Buffer::Work))),
        Kind::Replay => actions.push(launch(commit::moves(Buffer::State))),
        _ => {}
    }
    for slot in &setting.graph.slots {
        actions.extend(
            slot.histories
                .map(|(list, count, widest)| launch(commit::histories(list, count, widest))),
        );
        let nodes = slot.nodes.iter().map(|&index| (index, &setting.graph.nodes[index]));
        if kind == Kind::Replay {
            actions.extend(nodes.filter_map(|(_, node)| match &node.task {
                Task::Recur(op) => {
                    Some(Action::Launch(recurrence::job(setting, node, op, None), node.stage))
                }
                _ => None,
            }));
            continue;
        }
        actions.extend(rows::job(setting, &slot.nodes).map(launch));
        products(setting, slot, kind, &mut actions);
        for (index, node) in nodes {
            if matches!(node.task, Task::Hosted(_)) {
                actions.push(Action::Host(index));
            }
            actions.extend(
                own_jobs(setting, node, slot)
                    .into_iter()
                    .map(|job| Action::Launch(job, node.stage)),
            );
        }
    }
    actions
}

/// The launches that a node has to itself.
fn own_jobs<'a>(setting: Setting<'a>, node: &'a Node, slot: &Slot) -> Vec<Job<'a>> {
    vec![match &node.task {
        Task::Embed(table) => unpack::embed(*table, node.rows()),
        Task::Recur(op) => recurrence::job(setting, node, op, Some(node.rows())),
        Task::Attend(op, division) => attention::job(setting, node, op, *division),
        Task::Select(op) => return select::jobs(setting, node, *op, slot.scratch),
        Task::Sort { experts } => route::sort(
            setting.graph.nodes[node.inputs[0]].rows(),
            node.width,
            *experts,
            node.rows().start,
        ),
        _ => return Vec::new(),
    }]
}

fn products<'a>(setting: Setting<'a>, slot: &Slot, kind: Kind, actions: &mut Vec<Action<'a>>) {
    let nodes = slot.nodes.iter().map(|&index| &setting.graph.nodes[index]);
    let Some(stage) =
        nodes.clone().find(|node| matches!(node.task, Task::Product(_))).map(|node| node.stage)
    else {
        return;
    };
    let rows = if let Kind::Few(_, rows) = kind { Some(rows) } else { None };
    let (mut straight, mut through_shared) = (Vec::new(), Vec::new());
    for operands in nodes.filter_map(|node| Operands::new(setting, node)) {
        let Operands { product, input, output, encoding, .. } = operands;
        let inputs = product.stack.strips() * STRIP;
        match encoding.precision {
            Precision::Brain => actions.extend([
                Action::Launch(unpack::to_brain_floats(product.stack, slot.scratch), stage),
                Action::Library(LibraryProduct {
                    members: product.slots,
                    outputs: product.stack.outputs.next_multiple_of(8),
                    inputs,
                    weights: (slot.scratch, product.stack.tiles() * TILE * inputs),
                    input,
                    output,
                }),
            ]),
            _ if rows.is_some() => straight.push(operands),
            Precision::Half if setting.traits.unit == Unit::Open => straight.push(operands),
            _ => through_shared.push(operands),
        }
    }
    let straight = (!straight.is_empty()).then(|| direct::job(straight, setting.traits, rows));
    let jobs = straight.into_iter().chain(staged::jobs(through_shared, setting.traits));
    actions.extend(jobs.map(|job| Action::Launch(job, stage)));
}

/// Commands, and then a node that the host computes.
#[derive(Default)]
pub struct Segment {
    /// The clock of its first launch, which tells it from any other segment that has commands.
    pub id: usize,
    pub commands: Vec<Command>,
    pub hosted: Option<usize>,
}

pub struct Script {
    pub segments: Vec<Segment>,
    /// The first launch's clock, and each launch's stage.
    pub first_clock: usize,
    pub launches: Vec<Stage>,
}

/// A program's scripts, each written when it is first needed.
pub struct Scripts {
    pub all: HashMap<Kind, Script>,
    cache: KernelCache,
    /// The device's number for each kernel, by its fingerprint.
    loaded: HashMap<u128, usize>,
    pub clocks: usize,
}

impl Scripts {
    pub fn new(cache: KernelCache) -> Self {
        Self { all: HashMap::new(), cache, loaded: HashMap::new(), clocks: 0 }
    }

    pub fn get(
        &mut self,
        kind: Kind,
        blueprint: &Blueprint,
        device: &mut dyn Device,
    ) -> Result<&Script> {
        if !self.all.contains_key(&kind) {
            let script = self.write(kind, blueprint, device)?;
            self.clocks += script.launches.len() + 1;
            self.all.insert(kind, script);
        }
        Ok(&self.all[&kind])
    }

    fn write(
        &mut self,
        kind: Kind,
        blueprint: &Blueprint,
        device: &mut dyn Device,
    ) -> Result<Script> {
        let mut script =
            Script { segments: Vec::new(), first_clock: self.clocks, launches: Vec::new() };
        let (mut segment, mut unseen) =
            (Segment { id: self.clocks, ..Segment::default() }, Vec::<Kernel>::new());
        for action in actions(blueprint, kind) {
            let clock = self.clocks + script.launches.len();
            match action {
                Action::Launch(Job { name, threads, grid, body }, stage) => {
                    let kernel = Kernel::record(name, blueprint.traits, threads, clock, body);
                    let (views, parameters) = (
                        kernel.views.iter().map(|view| view.0).collect(),
                        kernel.parameters.clone(),
                    );
                    let fingerprint = kernel.fingerprint();
                    let number = self.loaded.get(&fingerprint).copied().unwrap_or_else(|| {
                        let known =
                            unseen.iter().position(|other| other.fingerprint() == fingerprint);
                        self.loaded.len()
                            + known.unwrap_or_else(|| {
                                unseen.push(kernel);
                                unseen.len() - 1
                            })
                    });
                    segment.commands.push(Command::Launch(Launch {
                        kernel: number,
                        views,
                        parameters,
                        grid,
                    }));
                    script.launches.push(stage);
                }
                Action::Library(product) => segment.commands.push(Command::Library(product)),
                Action::Host(node) => {
                    segment.hosted = Some(node);
                    script.segments.push(std::mem::replace(
                        &mut segment,
                        Segment { id: clock, ..Segment::default() },
                    ));
                }
            }
        }
        script.segments.push(segment);
        let compiled =
            unseen.into_par_iter().map(|kernel| Ok((self.cache.get(&kernel, device)?, kernel)));
        let compiled: Vec<_> = compiled.collect::<Result<_>>()?;
        device.load(&compiled)?;
        for (_, kernel) in compiled {
            self.loaded.insert(kernel.fingerprint(), self.loaded.len());
        }
        Ok(script)
    }
}

/// The name and the source or binary of every kernel that `plan` takes on a typical device of an
/// `api`, which need not be present. This is for checking them with that device's tools.
pub fn translate_all(plan: &Plan, settings: &Settings, api: Api) -> Result<Vec<(String, Vec<u8>)>> {
    let (traits, weights) = (Traits::typical(api), Weights::new(blueprint::ops(plan)));
    let blueprint = Blueprint::new(plan, settings, traits, &weights, &|_| None);
    let kinds = blueprint.graphs().flat_map(|(part, graph)| match graph.mode {
        Mode::Few => [1, DRAFT_STEP_ROWS / 2].map(|rows| Kind::few(part, rows, traits)),
        mode => [Kind::Many(mode); 2],
    });
    let mut kernels = HashMap::new();
    for action in kinds.chain([Kind::Replay]).flat_map(|kind| actions(&blueprint, kind)) {
        if let Action::Launch(Job { name, threads, body, .. }, _) = action {
            let kernel = Kernel::record(name, traits, threads, 0, body);
            kernels.insert(kernel.fingerprint(), kernel);
        }
    }
    let translate = |(fingerprint, kernel): (u128, Kernel)| {
        Ok((format!("{}-{fingerprint:032x}", kernel.name), kernel.translate()?.bytes))
    };
    kernels.into_par_iter().map(translate).collect()
}
