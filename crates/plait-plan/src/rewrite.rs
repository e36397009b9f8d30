//! Changes to a finished plan, which work for every family.

use plait_weights::{Format, Matrix};

use crate::{Op, Plan, Result, Value};

/// Rounds the large matrices to Q8_0 or Q4_0, where that makes them smaller and their width allows.
///
/// Embedding tables, routers and slim gate projections stay as they are, since they take little
/// time and rounding them costs much. The output head gets Q8_0 for the same reason.
pub fn quantize(plan: &Plan, format: Format) -> Result<Plan> {
    let mut rounded = Rounded::default();
    quantize_nodes(plan, format, &mut rounded)?
        .map_head(|head| quantize_nodes(head, format, &mut rounded))
}

/// Matrices and what they became, so that products that share one still do.
#[derive(Default)]
struct Rounded(Vec<[Matrix; 2]>);

impl Rounded {
    fn round(&mut self, matrix: &mut Matrix, format: Format) -> Result<()> {
        if let Some([_, rounded]) = self.0.iter().find(|[original, _]| original.is(matrix)) {
            *matrix = rounded.clone();
            return Ok(());
        }
        let original = matrix.clone();
        round(matrix, format).map(|()| self.0.push([original, matrix.clone()]))
    }
}

fn quantize_nodes(plan: &Plan, format: Format, rounded: &mut Rounded) -> Result<Plan> {
    let nodes = plan.nodes();
    let routes = nodes.iter().filter(|node| matches!(node.op, Op::Route(_)));
    let routers: Vec<Value> = routes.map(|node| node.inputs[0]).collect();
    let head = nodes.iter().rposition(|node| matches!(node.op, Op::Linear { .. }));
    let mut index = 0;
    plan.rewrite(|plan, mut node| {
        match &mut node.op {
            Op::Linear { weights, .. } if Some(index) == head => {
                rounded.round(weights, Format::Q8_0)?
            }
            Op::Linear { weights, .. } if !routers.contains(&Value(index)) && !is_slim(weights) => {
                rounded.round(weights, format)?;
            }
            Op::Experts(all) => {
                let matrices =
                    all.experts.iter_mut().flat_map(|e| [&mut e.gate, &mut e.up, &mut e.down]);
                matrices.into_iter().try_for_each(|matrix| round(matrix, format))?;
            }
            _ => {}
        }
        index += 1;
        plan.push(node.op, &node.inputs, node.stage)
    })
}

/// Whether a matrix is a gate or one half of a low-rank pair.
fn is_slim(matrix: &Matrix) -> bool {
    let (short, long) = (matrix.rows().min(matrix.columns()), matrix.rows().max(matrix.columns()));
    short <= 128 && 16 * short <= long
}

fn round(matrix: &mut Matrix, format: Format) -> Result<()> {
    let fits = matrix.columns().is_multiple_of(format.block_len());
    if fits && format.bytes_for(matrix.columns()) < matrix.row_bytes() {
        *matrix = matrix.quantized(format)?;
    }
    Ok(())
}
