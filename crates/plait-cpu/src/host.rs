//! Computes single operations for a backend that has no room for their matrices.

use std::mem::discriminant;

use plait_plan::{Error, Host, Op, Plan, Result, Settings, StateLayout, Value};

use crate::{
    CpuOptions,
    buffer::{Buffer, Disjoint},
    frame::{Drafted, Frame, Row, Shape},
    kernels::{experts, products, row_wise},
    pool::Pool,
    schedule::Schedule,
    simd::Simd,
    store::{Placement, Store},
    workspace::{Workers, Workspace},
};

/// A plan of the hosted operations of `plan` and its head, each once. Each follows stand-ins for
/// its inputs, which only have a width.
pub fn hosted_plan(plan: &Plan, is_hosted: &dyn Fn(&Op) -> bool) -> Result<Plan> {
    let mut hosted = Plan::default();
    for plan in [plan].into_iter().chain(plan.head()) {
        for node in plan.nodes().iter().filter(|node| has_matrices(&node.op)) {
            if !is_hosted(&node.op) || find(&hosted, &node.op).is_some() {
                continue;
            }
            let stand_in = |&input: &Value| {
                let register = hosted.add_register(plan.width(input));
                hosted.push(Op::Recall(register), &[], node.stage)
            };
            let inputs = node.inputs.iter().map(stand_in).collect::<Result<Vec<_>>>()?;
            hosted.push(node.op.clone(), &inputs, node.stage)?;
        }
    }
    Ok(hosted)
}

fn has_matrices(op: &Op) -> bool {
    op.first_matrix().is_some()
}

fn find(hosted: &Plan, op: &Op) -> Option<usize> {
    let matrix = op.first_matrix()?;
    hosted.nodes().iter().position(|node| {
        discriminant(&node.op) == discriminant(op)
            && node.op.first_matrix().is_some_and(|ours| ours.is(matrix))
    })
}

pub struct CpuHost<S: Simd> {
    simd: S,
    plan: Plan,
    schedule: Schedule,
    store: Store,
    layout: StateLayout,
    drafted: Drafted,
    values: Buffer,
    rows: Vec<Row>,
    encoded: products::Encoded,
    experts: experts::Scratch,
    workers: Workers<S>,
}

impl<S: Simd> CpuHost<S> {
    /// `plan` is from [`hosted_plan`].
    pub fn new(simd: S, plan: &Plan, settings: &Settings, options: &CpuOptions) -> Result<Self> {
        let mut workers = Pool::new(options.threads, || Workspace::new(simd))?;
        let placement = Placement::new(simd, plan, settings.exact, options.stream_experts);
        let [store, _] = placement.pack(simd, plan, &mut workers)?;
        let layout = StateLayout::new(plan, settings);
        Ok(Self {
            simd,
            plan: plan.clone(),
            schedule: Schedule::one_at_a_time(plan),
            store,
            drafted: Drafted::new(plan, &layout),
            layout,
            values: Buffer::default(),
            rows: Vec::with_capacity(settings.max_rows),
            encoded: products::Encoded::default(),
            experts: experts::Scratch::default(),
            workers,
        })
    }

    /// The kernels rely on these sizes.
    fn check(&self, op: usize, tokens: &[u32], inputs: &[&[f32]]) -> Result<()> {
        let node = self.plan.nodes().get(op).filter(|node| has_matrices(&node.op));
        let node = node.ok_or_else(|| Error::Device(format!("the CPU holds no operation {op}")))?;
        let sizes = node.inputs.iter().map(|&input| tokens.len() * self.plan.width(input));
        if !sizes.eq(inputs.iter().map(|input| input.len())) {
            return Err(Error::Shape(format!("an operation lacks {} rows of input", tokens.len())));
        }
        match &node.op {
            Op::Embed(table) => {
                match tokens.iter().find(|&&token| token as usize >= table.rows()) {
                    Some(&token) => Err(Error::UnknownToken { token, vocabulary: table.rows() }),
                    None => Ok(()),
                }
            }
            Op::Experts(all) => {
                let (width, experts) = (self.plan.width(node.inputs[1]), all.experts.len());
                let mut chosen = inputs[1].chunks(width).flat_map(|route| &route[..width / 2]);
                chosen.find(|&&expert| expert as usize >= experts).map_or(Ok(()), |expert| {
                    Err(Error::Device(format!("a route names expert {expert} of {experts}")))
                })
            }
            _ => Ok(()),
        }
    }
}

impl<S: Simd> Host for CpuHost<S> {
    fn find(&self, op: &Op) -> Option<usize> {
        find(&self.plan, op)
    }

    fn compute(&mut self, op: usize, tokens: &[u32], inputs: &[&[f32]]) -> Result<&[f32]> {
        self.check(op, tokens, inputs)?;
        if tokens.is_empty() {
            return Ok(&[]);
        }
        self.rows.clear();
        let row = |(index, &token)| Row { span: 0, index, position: index, token, wanted: true };
        self.rows.extend(tokens.iter().enumerate().map(row));
        let (plan, schedule, node) = (&self.plan, &self.schedule, &self.plan.nodes()[op]);
        let shape = Shape { room: tokens.len(), first: 0, rows: tokens.len() };
        let output = shape.extent(plan, schedule, Value(op));
        let values = self.values.take::<f32>(output.end);
        for (&value, input) in node.inputs.iter().zip(inputs) {
            values[shape.extent(plan, schedule, value)].copy_from_slice(input);
        }
        let frame = &Frame {
            plan,
            schedule,
            store: &self.store,
            layout: &self.layout,
            spans: &[],
            rows: &self.rows,
            job: op..op + 1,
            values: Disjoint::new(values),
            arenas: &[],
            shape,
            drafted: &self.drafted,
            draft_entries: Disjoint::new(&mut []),
            replaying: false,
            recalled: &[],
        };
        let (s, workers, encoded) = (self.simd, &mut self.workers, &mut self.encoded);
        match &node.op {
            Op::Linear { .. } => products::run(s, frame, encoded, workers),
            Op::Experts(op) => experts::run(s, (frame, op), (encoded, &mut self.experts), workers),
            _ => row_wise::run(s, frame, workers),
        }
        Ok(&values[output])
    }
}
