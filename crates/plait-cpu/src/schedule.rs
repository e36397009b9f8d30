//! Groups a plan's nodes into parallel jobs, and gives each value its place in memory.

use std::ops::Range;

use plait_plan::{Op, Plan, Stage, Value};

/// Rows of a value start on cache lines.
const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Cheap operations, all applied to one row before the next so that it stays in cache.
    RowWise,
    /// Matrix products that read the same value.
    Products,
    /// One operation with a kernel of its own.
    Alone,
}

/// Nodes that run as one job.
#[derive(Debug)]
pub struct Job {
    pub kind: Kind,
    pub nodes: Range<usize>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// All its rows are kept, after those of values this many columns wide.
    Shared(usize),
    /// Only its own row-wise job reads it, so one row at this offset in a thread's scratch does.
    Local(usize),
}

#[derive(Debug, Default)]
pub struct Schedule {
    pub jobs: Vec<Job>,
    pub places: Vec<Place>,
    pub shared_width: usize,
    pub local_width: usize,
    /// The first node that needs only the wanted rows.
    pub narrow_from: usize,
    /// The values that earlier nodes leave for it and those after it.
    pub carried: Vec<Value>,
    /// The values that accepting a draft reads.
    pub replayed: Vec<Value>,
}

fn kind(op: &Op) -> Kind {
    match op {
        Op::Linear { .. } => Kind::Products,
        Op::DeltaRule(_) | Op::Wkv(_) | Op::Select(_) | Op::Attention(_) | Op::Experts(_) => {
            Kind::Alone
        }
        _ => Kind::RowWise,
    }
}

/// Whether an operation reads other rows of its input too.
fn looks_back(op: &Op) -> bool {
    matches!(op, Op::Convolve { .. } | Op::Keep(_))
}

fn group(plan: &Plan, narrow_from: usize) -> Vec<Job> {
    let mut jobs: Vec<Job> = Vec::new();
    let has = |job: &Job, test: fn(&Op) -> bool| {
        plan.nodes()[job.nodes.clone()].iter().any(|node| test(&node.op))
    };
    for (index, node) in plan.nodes().iter().enumerate() {
        let kind = kind(&node.op);
        let joins = |job: &&mut Job| {
            let first = &plan.nodes()[job.nodes.start];
            let fits = match (&first.op, &node.op) {
                (Op::Linear { groups: a, .. }, Op::Linear { groups: b, .. }) => {
                    (a, &first.inputs, first.stage) == (b, &node.inputs, node.stage)
                }
                (_, op) if looks_back(op) => node.inputs[0].0 < job.nodes.start,
                // One thread's rows must not read a log while another's add to it.
                (_, Op::Pool(_)) => !has(job, |op| matches!(op, Op::Append(_))),
                (_, Op::Append(_)) => !has(job, |op| matches!(op, Op::Pool(_))),
                _ => kind == Kind::RowWise,
            };
            job.kind == kind && index != narrow_from && fits
        };
        match jobs.last_mut().filter(joins) {
            Some(job) => job.nodes.end += 1,
            None => jobs.push(Job { kind, nodes: index..index + 1, stage: node.stage }),
        }
    }
    jobs
}

/// The lowest offset at which `width` columns overlap nothing in `taken`, which is sorted.
fn first_fit(taken: &[(Range<usize>, usize)], width: usize) -> (usize, usize) {
    let mut offset = 0;
    for (index, (columns, _)) in taken.iter().enumerate() {
        if offset + width <= columns.start {
            return (index, offset);
        }
        offset = columns.end;
    }
    (taken.len(), offset)
}

impl Schedule {
    /// Only places, for a plan whose operations each follow their own inputs and run by themselves.
    pub fn one_at_a_time(plan: &Plan) -> Self {
        let (mut this, mut offset) = (Self::default(), 0);
        for node in plan.nodes() {
            this.places.push(Place::Shared(offset));
            offset += node.width.next_multiple_of(ALIGNMENT);
            if !matches!(node.op, Op::Recall(_)) {
                offset = 0;
            }
        }
        this
    }

    /// With `drafts`, the inputs of the nodes that write state outlast the step, to be replayed.
    pub fn new(plan: &Plan, drafts: bool) -> Self {
        let (nodes, narrow_from) = (plan.nodes(), plan.stateful_prefix());
        let mut last_read: Vec<usize> = (0..nodes.len()).collect();
        for (index, node) in nodes.iter().enumerate() {
            node.inputs.iter().for_each(|input| last_read[input.0] = index);
        }
        let replayed = nodes.iter().filter(|node| drafts && node.op.writes_state());
        let mut replayed: Vec<Value> = replayed.flat_map(|node| node.inputs.clone()).collect();
        replayed.sort_unstable();
        replayed.dedup();
        plan.outputs().iter().chain(&replayed).for_each(|value| last_read[value.0] = usize::MAX);

        let jobs = group(plan, narrow_from);
        let (mut places, mut shared_width, mut local_width) = (Vec::new(), 0, 0);
        let mut taken: Vec<(Range<usize>, usize)> = Vec::new();
        for job in &jobs {
            // Threads are at different rows of a job, so no memory changes hands within one.
            taken.retain(|&(_, value)| last_read[value] >= job.nodes.start);
            let mut local = 0;
            for index in job.nodes.clone() {
                let width = nodes[index].width.next_multiple_of(ALIGNMENT);
                if job.kind == Kind::RowWise && last_read[index] < job.nodes.end {
                    places.push(Place::Local(local));
                    local += width;
                } else {
                    let (rank, offset) = first_fit(&taken, width);
                    taken.insert(rank, (offset..offset + width, index));
                    places.push(Place::Shared(offset));
                    shared_width = shared_width.max(offset + width);
                }
            }
            local_width = local_width.max(local);
        }
        let carried = (0..narrow_from).filter(|&value| last_read[value] >= narrow_from);
        let carried = carried.map(Value).collect();
        Self { jobs, places, shared_width, local_width, narrow_from, carried, replayed }
    }
}
