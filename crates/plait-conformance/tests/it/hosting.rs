//! The CPU computing single operations for another backend.

use plait_cpu::CpuOptions;
use plait_plan::{Error, Interpreter, Op, Value};
use plait_weights::Format::*;

use crate::{
    backend::Backend,
    harness::{EXACT, assert_close},
    routing::mixture,
};

#[test]
fn a_host_computes_tables_products_and_experts_on_given_rows() {
    let mut case = mixture(70, [Q4K, Q4_0, Q6K], 1.0, None);
    let tied = case.matrix(Q4K, 70, 256);
    let x = case.push(Op::Embed(tied.clone()), &[]);
    case.push(Op::Linear { weights: tied, groups: 1 }, &[x]);
    let weights = case.matrix(Q8_0, 2 * 21, 128);
    case.push(Op::Linear { weights, groups: 2 }, &[x]);
    let nodes = case.plan.nodes().to_vec();
    let first = case.plan.outputs().len();
    (0..nodes.len()).for_each(|index| _ = case.plan.add_output(Value(index)));
    let values = case.run(&mut Interpreter::new(&case.plan, &case.settings), &[70], false);
    let rows =
        |value: usize, count: usize| &values[first + value][(70 - count) * nodes[value].width..];

    let cpus = Backend::all().into_iter().filter_map(|backend| backend.cpu());
    for (cpu, stream_experts) in cpus.flat_map(|cpu| [(cpu, false), (cpu, true)]) {
        let options = CpuOptions { stream_experts, ..cpu };
        // All but the first table.
        let is_hosted = |op: &Op| !matches!(op, Op::Embed(table) if table.format() == F32 && table.columns() == 256);
        let mut host = plait_cpu::host(&case.plan, &is_hosted, &case.settings, &options).unwrap();
        let found: Vec<_> = nodes.iter().map(|node| host.find(&node.op)).collect();
        assert_eq!(found.iter().flatten().count(), 5);
        for count in [1, 70, 9] {
            let tokens: Vec<u32> = (70 - count as u32..70).collect();
            for (index, op) in found.iter().enumerate().filter_map(|(i, op)| Some((i, (*op)?))) {
                let inputs = Vec::from_iter(nodes[index].inputs.iter().map(|x| rows(x.0, count)));
                let ours = host.compute(op, &tokens, &inputs).unwrap();
                assert_close(ours, rows(index, count), EXACT, &format!("node {index}, {cpu:?}"));
            }
        }
        let (table, experts) = (found[x.0].unwrap(), found[3].unwrap());
        assert!(matches!(host.compute(table, &[70], &[]), Err(Error::UnknownToken { .. })));
        assert!(host.compute(experts, &[0], &[rows(0, 2), rows(2, 1)]).is_err());
        assert!(host.compute(experts, &[0], &[rows(0, 1), &[0.0, 6.0, 0.5, 0.5]]).is_err());
    }
}
