//! The sizes that each operation accepts. Model files are untrusted, and this is where a lie
//! about a size is caught before any kernel relies on it.

use plait_weights::Matrix;

use crate::{
    Attention, DeltaRule, Experts, Log, Op, Pairing, Plan, Pool, Ranking, RegisterId, Route,
    Select, Source, Visible,
};

/// Indices travel in rows of `f32`, which counts exactly up to here.
const MAX_SIZE: usize = 1 << 24;

/// Nothing in a file bounds this much work, so a limit must.
const MAX_SINKHORN_ROUNDS: usize = 1000;

type Checked<T> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

fn divides(part: usize, whole: usize) -> bool {
    part > 0 && whole > 0 && whole.is_multiple_of(part)
}

fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |total, &size| total.saturating_mul(size))
}

pub(crate) fn check_log(log: &Log) -> Checked<()> {
    let sizes = [log.width, log.stride, log.window.unwrap_or(1)];
    require!(sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)), "{log:?} is out of range");
    Ok(())
}

pub(crate) fn output_width(plan: &Plan, op: &Op, inputs: &[usize]) -> Checked<usize> {
    require!(!inputs.contains(&0), "an input is empty");
    let width = match (op, inputs) {
        (Op::Embed(table), []) => table.columns(),
        (&Op::Linear { ref weights, groups }, &[x]) => {
            require!(divides(groups, weights.rows()), "{} has no {groups} parts", weights.name());
            reads(weights, x / groups)?;
            require!(divides(groups, x), "a row of {x} has no {groups} equal parts");
            weights.rows()
        }
        (Op::Norm(norm), &[x]) => {
            let gain = norm.gain.as_ref().map_or(x, |gain| gain.len());
            require!(
                divides(norm.part, x) && (gain == norm.part || gain == x),
                "a norm over {} with {gain} weights reads a row of {x}",
                norm.part
            );
            x
        }
        (Op::Activate(_), &[x]) => x,
        (Op::Gate(_) | Op::Add, &[a, b]) => {
            require!(a == b, "rows of {a} and {b} are combined");
            a
        }
        (Op::Multiply, &[a, b]) => {
            require!(divides(b, a), "a row of {b} scales a row of {a}");
            a
        }
        (Op::Affine { scale, bias }, &[x]) => {
            let (scale, bias) = (scale.len(), bias.len());
            require!(
                divides(scale, x) && divides(bias, x),
                "{scale} factors and {bias} biases apply to a row of {x}"
            );
            x
        }
        (&Op::Slice { part, ref columns }, &[x]) => {
            require!(
                divides(part, x) && !columns.is_empty() && columns.end <= part,
                "columns {columns:?} of every {part} are taken from a row of {x}"
            );
            x / part * columns.len()
        }
        (&Op::Concat(parts), [_, ..]) => {
            require!(inputs.iter().all(|&x| divides(parts, x)), "{inputs:?} lack {parts} parts");
            inputs.iter().sum()
        }
        (&Op::Sum(part), &[x]) => {
            require!(divides(part, x), "a row of {x} has no parts of {part}");
            x / part
        }
        (&Op::Mix(part), &[weights, ref mixed @ ..]) => {
            require!(mixed.iter().all(|&x| divides(part, x)), "{mixed:?} lack parts of {part}");
            let parts = mixed.iter().sum::<usize>() / part.max(1);
            require!(divides(parts, weights), "{weights} weights mix {parts} parts");
            weights / parts * part
        }
        (Op::Sinkhorn(op), &[x]) => {
            let sane = (1..=MAX_SINKHORN_ROUNDS).contains(&op.rounds);
            require!(sane && x == product(&[op.size; 2]), "{op:?} reads a row of {x}");
            x
        }
        (Op::Angles(frequencies), []) => 2 * frequencies.len(),
        (Op::Rope(rope), &[x, angles]) => {
            let pairs = angles / 2;
            let distance =
                if let Pairing::Apart(distance) = rope.pairing { distance } else { pairs };
            let end = rope.start.saturating_add(distance).saturating_add(pairs);
            require!(
                divides(rope.head, x)
                    && divides(2, angles)
                    && distance >= pairs
                    && end <= rope.head,
                "{rope:?} turns {pairs} pairs in a row of {x}"
            );
            x
        }
        (Op::Convolve { taps, history }, &[x]) => {
            require!(divides(x, taps.len()), "{} convolution weights for {x} channels", taps.len());
            holds(plan, *history, taps.len() - x)?;
            x
        }
        (Op::Keep(register), &[x]) => return holds(plan, *register, x).map(|()| 0),
        (Op::Recall(register), []) => plan.registers()[register.0],
        (Op::DeltaRule(rule), &[query, key, value, decay, rate]) => {
            delta_rule(plan, rule, [query, key, value, decay, rate])?
        }
        (Op::Wkv(op), &[x, _, _, _, _, _]) => {
            require!(divides(op.head, x) && inputs == [x; 6], "{op:?} reads rows of {inputs:?}");
            holds(plan, op.state, x * op.head)?;
            x
        }
        (Op::Pool(op), []) => pool(plan, op)?,
        (Op::Select(op), _) => select(plan, op, inputs)?,
        (Op::Append(log), &[x]) => {
            let width = plan.logs()[log.0].width;
            require!(x == width, "a row of {x} is added to a log of {width}");
            return Ok(0);
        }
        (Op::Attention(op), &[query, ref selection @ ..]) => attention(plan, op, query, selection)?,
        (Op::Route(op), &[experts]) => route(op, experts)?,
        (Op::Experts(op), &[x, route]) => experts(op, x, route)?,
        _ => return Err(format!("an operation has {} inputs", inputs.len())),
    };
    require!((1..=MAX_SIZE).contains(&width), "a row of {width} is outside 1 to {MAX_SIZE}");
    Ok(width)
}

fn reads(weights: &Matrix, width: usize) -> Checked<()> {
    let (name, columns) = (weights.name(), weights.columns());
    require!(columns == width, "{name} has {columns} columns but reads a row of {width}");
    Ok(())
}

fn holds(plan: &Plan, register: RegisterId, elements: usize) -> Checked<()> {
    let size = plan.registers()[register.0];
    require!(size == elements, "a register of {size} must hold {elements}");
    Ok(())
}

fn delta_rule(plan: &Plan, rule: &DeltaRule, inputs: [usize; 5]) -> Checked<usize> {
    let [query, key, value, decay, rate] = inputs;
    require!(
        divides(rule.key_heads, rule.value_heads)
            && [query, key] == [product(&[rule.key_heads, rule.key_width]); 2]
            && value == product(&[rule.value_heads, rule.value_width])
            && rate == rule.value_heads
            && (decay == rate || decay == rate * rule.key_width),
        "{rule:?} reads rows of {inputs:?}"
    );
    holds(plan, rule.state, value * rule.key_width)?;
    Ok(value)
}

fn pool(plan: &Plan, op: &Pool) -> Checked<usize> {
    let (values, tokens) = (plan.logs()[op.values.0], product(&[op.blocks, op.stride]));
    require!(
        values.stride == 1
            && divides(op.blocks, values.width)
            && (1..=values.window.unwrap_or(MAX_SIZE)).contains(&tokens),
        "{} blocks of {} tokens are pooled from {values:?}",
        op.blocks,
        op.stride
    );
    if let Some(scores) = &op.scores {
        let (log, bias) = (plan.logs()[scores.log.0], scores.bias.len());
        require!(
            log == values && bias == op.stride * values.width,
            "{log:?} and {bias} biases weight {values:?}"
        );
    }
    Ok(values.width / op.blocks)
}

fn select(plan: &Plan, op: &Select, inputs: &[usize]) -> Checked<usize> {
    let keys = plan.logs()[op.keys.0];
    let fits = match (op.ranking, inputs) {
        (Ranking::Indexer, &[query, heads]) => query == heads * keys.width,
        (Ranking::Chunks, &[query]) => query == keys.width,
        _ => false,
    };
    require!(fits && keys.window.is_none() && op.count > 0, "{op:?} reads {inputs:?} and {keys:?}");
    Ok(op.count.saturating_add(usize::from(op.ranking == Ranking::Chunks)))
}

fn attention(plan: &Plan, op: &Attention, query: usize, selection: &[usize]) -> Checked<usize> {
    let Attention { heads, kv_heads, value_width, .. } = *op;
    require!(
        divides(kv_heads, heads) && divides(heads, query) && !op.sources.is_empty(),
        "{heads} query heads and {kv_heads} key heads read a row of {query}"
    );
    let sinks = op.sinks.as_ref().map_or(heads, |sinks| sinks.len());
    require!(sinks == heads, "{heads} heads have {sinks} sinks");
    let selects = op.sources.iter().any(Source::selects);
    require!(selection.len() == usize::from(selects), "attention lacks or ignores a selection");
    for source in &op.sources {
        let (keys, values) = (plan.logs()[source.keys.0], plan.logs()[source.values.0]);
        require!(
            keys.width == query / heads * kv_heads
                && divides(kv_heads, values.width)
                && value_width <= values.width / kv_heads
                && (keys.stride, keys.window) == (values.stride, values.window)
                && !matches!(source.visible, Visible::Selected(run) if run == 0 || run > MAX_SIZE),
            "{kv_heads} heads with queries of {} and values of {value_width} read {keys:?} and \
             {values:?}",
            query / heads
        );
    }
    Ok(heads * value_width)
}

fn route(op: &Route, experts: usize) -> Checked<usize> {
    let bias = op.bias.as_ref().map_or(experts, |bias| bias.len());
    require!((1..=experts).contains(&op.count), "{} of {experts} experts are chosen", op.count);
    require!(
        [bias, op.scale.len()] == [experts; 2],
        "{experts} experts have {bias} biases and {} scales",
        op.scale.len()
    );
    let listed = op.by_token.as_deref().unwrap_or_default();
    require!(listed.iter().all(|&e| (e as usize) < experts), "a token names a missing expert");
    Ok(2 * op.count)
}

fn experts(op: &Experts, x: usize, route: usize) -> Checked<usize> {
    let Some(first) = op.experts.first() else { return Err("there are no experts".into()) };
    require!(divides(2, route), "a route has {route} elements");
    let (inner, width) = (first.gate.rows(), first.down.rows());
    for expert in &op.experts {
        let rows = [expert.gate.rows(), expert.up.rows(), expert.down.rows()];
        require!(rows == [inner, inner, width], "{} differs in shape", expert.gate.name());
        reads(&expert.gate, x)?;
        reads(&expert.up, x)?;
        reads(&expert.down, inner)?;
    }
    Ok(width)
}
