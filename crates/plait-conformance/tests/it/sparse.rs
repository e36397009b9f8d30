//! Pooling and selecting.

use plait_plan::{CacheFormat, Op, Pool, PoolScores, Ranking, Select, Value};
use rand::RngExt;

use crate::harness::{Case, EXACT, each};

/// Small whole numbers, whose sums are exact in any order and often tie.
fn whole(case: &mut Case, width: usize, most: i8) -> Value {
    let draw = |_| f32::from(case.rng.random_range(-most..=most));
    let values: Vec<f32> = (0..case.tokens * width).map(draw).collect();
    case.table(&values)
}

#[test]
fn selections_agree_among_thousands_of_candidates_with_ties() {
    // Each has fewer candidates than winners at first, or many more.
    let shapes = [(0, 1, 40), (0, 4, 5), (3000, 1, 512), (4100, 1, 2048), (6000, 2, 7)];
    each(shapes, |(prompt, stride, count)| {
        each([true, false], |exact| {
            let mut case = Case::new(count as u64, prompt + 90);
            (case.prompt, case.settings.max_rows) = (prompt, 512);
            if !exact {
                (case.settings.exact, case.settings.cache) = (false, CacheFormat::F16);
            }
            let keys = whole(&mut case, 32, 1);
            let keys = case.log(keys, stride, None);
            let [heads, weights, query] = [4 * 32, 4, 32].map(|width| whole(&mut case, width, 2));
            let select = |ranking| Op::Select(Select { keys, count, ranking });
            case.output(select(Ranking::Indexer), &[heads, weights]);
            case.output(select(Ranking::Chunks), &[query]);
            case.check(&format!("{count} after {prompt}, exact: {exact}"), 0.0);
        });
    });
}

#[test]
fn pools_agree_with_and_without_scores() {
    each([(4, 2, 64), (4, 1, 37), (128, 1, 48), (3, 3, 20)], |(stride, blocks, part)| {
        let mut case = Case::new(stride as u64, 270);
        let [values, scores] = [1.0, 4.0].map(|largest| {
            let rows = case.input(blocks * part, -largest, largest);
            case.log(rows, 1, Some(blocks * stride))
        });
        let bias = case.vector(stride * blocks * part, -1.0, 1.0);
        for scores in [None, Some(PoolScores { log: scores, bias })] {
            case.output(Op::Pool(Pool { values, stride, blocks, scores }), &[]);
        }
        case.check(&format!("{blocks} blocks of {stride}"), EXACT);
    });
}
