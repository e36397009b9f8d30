use plait_plan::{
    Attention, CacheFormat, Error, Interpreter, Log, LogId, Op, Program, Source, Span, Visible,
};
use rand::RngExt;

use crate::{
    backend::Backend,
    harness::{Case, assert_close, bits, each},
};

fn log(case: &mut Case, log: Log) -> LogId {
    let entries = case.input(log.width, -1.0, 1.0);
    case.log(entries, log.stride, log.window)
}

fn plain(
    tokens: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
    window: Option<usize>,
) -> Case {
    let mut case = Case::new(width as u64, tokens);
    let query = case.input(heads * width, -1.0, 1.0);
    let [keys, values] =
        [(); 2].map(|()| log(&mut case, Log { window, ..Log::of_width(kv_heads * width) }));
    let (scale, sources) =
        (6.0 / (width as f32).sqrt(), vec![Source { keys, values, visible: Visible::All }]);
    let attention = Attention { heads, kv_heads, value_width: width, scale, sinks: None, sources };
    case.output(Op::Attention(attention), &[query]);
    case
}

#[test]
fn every_cache_format_agrees_across_tiles_partitions_and_windows() {
    each([CacheFormat::F32, CacheFormat::F16, CacheFormat::Q8], |cache| {
        let shapes = [
            (600, 2, 1, 32, None),
            (90, 6, 2, 37, None),
            (700, 3, 3, 16, Some(100)),
            (80, 2, 2, 64, Some(1)),
        ];
        each(shapes, |(tokens, heads, kv_heads, width, window)| {
            let mut case = plain(tokens, heads, kv_heads, width, window);
            case.settings.cache = cache;
            case.check(&format!("{cache:?}, {tokens} tokens"), 1e-11);
            if cache != CacheFormat::F32 {
                case.settings.exact = false;
                case.check(&format!("{cache:?}, {tokens} tokens, not exact"), 1e-5);
            }
        });
    });
}

#[test]
fn queries_beyond_half_precision_stay_finite() {
    let mut case = Case::new(1, 90);
    (case.settings.exact, case.settings.cache) = (false, CacheFormat::F16);
    let [query, entries] = [128, 64].map(|width| case.input(width, -2e5, 2e5));
    let log = case.log(entries, 1, None);
    let sources = vec![Source { keys: log, values: log, visible: Visible::All }];
    let attention =
        Attention { heads: 2, kv_heads: 1, value_width: 64, scale: 3e-11, sinks: None, sources };
    case.output(Op::Attention(attention), &[query]);
    each(Backend::all(), |backend| {
        for chunk in [1, 90] {
            let outputs = case.run(&mut *case.compile(&backend), &[chunk], false);
            assert!(outputs[0].iter().all(|value| value.is_finite()), "{backend}, {chunk} rows");
        }
    });
}

#[test]
fn sources_selections_and_sinks_share_one_softmax() {
    for run in [1, 5] {
        let mut case = Case::new(run as u64, 200);
        let query = case.input(4 * 48, -1.0, 1.0);
        let recent = log(&mut case, Log { window: Some(17), ..Log::of_width(48) });
        let pooled = log(&mut case, Log { stride: 2, ..Log::of_width(48) });
        let mut selection = Vec::new();
        for position in 0..case.tokens {
            let runs = (position + 1).div_ceil(2 * run);
            let mut chosen: Vec<f32> =
                (0..runs).filter(|_| case.rng.random_bool(0.8)).map(|run| run as f32).collect();
            chosen.resize(100, -1.0);
            selection.extend(chosen);
        }
        let selection = case.table(&selection);
        let sources = [(recent, Visible::All), (pooled, Visible::Selected(run))]
            .map(|(log, visible)| Source { keys: log, values: log, visible })
            .into();
        let sinks = Some(case.vector(4, 0.0, 3.0));
        let attention =
            Attention { heads: 4, kv_heads: 1, value_width: 32, scale: 0.5, sinks, sources };
        case.output(Op::Attention(attention), &[query, selection]);
        case.check("sparse", 1e-11);
        (case.settings.exact, case.settings.cache) = (false, CacheFormat::F16);
        case.check("sparse, not exact", 1e-5);
    }
}

/// The last rows of a prefill, then one decoded row.
fn last_rows(case: &Case, program: &mut dyn Program) -> Vec<f32> {
    let tokens: Vec<u32> = (0..case.tokens as u32).collect();
    let (mut state, mut rows) = (program.new_state().unwrap(), Vec::new());
    let (prompt, last) = tokens.split_at(tokens.len() - 1);
    for tokens in prompt.chunks(case.settings.max_rows).chain([last]) {
        let is_end = state.position() + tokens.len() >= prompt.len();
        let wanted = if is_end { tokens.len().min(3) } else { 0 };
        program.step(&mut [Span::new(&mut state, tokens, wanted)]).unwrap();
        rows.extend(program.output(0));
    }
    rows
}

#[test]
#[ignore = "takes a minute"]
fn real_sizes_agree_on_a_half_precision_cache() {
    let shapes = [
        (32, 4, 512, 769, Some(512)),
        (16, 1, 512, 769, Some(512)),
        (32, 16, 256, 1537, Some(1024)),
        (16, 8, 256, 1537, Some(1024)),
        (32, 4, 512, 8193, None),
    ];
    each(shapes, |(heads, kv_heads, width, tokens, window)| {
        let mut case = plain(tokens, heads, kv_heads, width, window);
        (case.settings.cache, case.settings.max_rows) = (CacheFormat::F16, 768);
        let expected = last_rows(&case, &mut Interpreter::new(&case.plan, &case.settings));
        case.settings.exact = false;
        each(Backend::all(), |backend| {
            let ours = last_rows(&case, &mut *case.compile(&backend));
            let prefill = ours.len() - heads * width;
            for (phase, rows) in [("prefill", 0..prefill), ("decode", prefill..ours.len())] {
                let what = format!("{heads} {kv_heads} {width} {tokens}, {phase}, {backend}");
                assert_close(&ours[rows.clone()], &expected[rows], 1e-6, &what);
            }
        });
    });
}

#[test]
fn a_step_past_the_context_is_refused_and_changes_nothing() {
    let mut case = plain(70, 2, 1, 16, Some(9));
    case.settings.context = 70;
    each(Backend::one_each(0), |backend| {
        let mut program = case.compile(&backend);
        let expected = case.run(&mut *program, &[60], false).remove(0);
        let (mut state, tokens) = (program.new_state().unwrap(), Vec::from_iter(0..70));
        program.step(&mut [Span::new(&mut state, &tokens[..60], 0)]).unwrap();
        let refused = program.step(&mut [Span::new(&mut state, &tokens[..11], 1)]);
        assert!(matches!(refused, Err(Error::ContextFull { needed: 71, context: 70 })));
        program.step(&mut [Span::new(&mut state, &tokens[60..], 10)]).unwrap();
        assert_eq!(bits(&[program.output(0).to_vec()]), bits(&[expected[60 * 32..].to_vec()]));
    });
}

#[test]
fn a_value_that_is_not_finite_spoils_no_earlier_row() {
    let mut case = Case::new(1, 300);
    let mut values = case.vector(300 * 32, -1.0, 1.0).to_vec();
    values[290 * 32 + 5] = f32::NAN;
    let (query, values) = (case.input(32, -1.0, 1.0), case.table(&values));
    let (keys, values) = (log(&mut case, Log::of_width(32)), case.log(values, 1, None));
    let sources = vec![Source { keys, values, visible: Visible::All }];
    let attention =
        Attention { heads: 1, kv_heads: 1, value_width: 32, scale: 1.0, sinks: None, sources };
    case.output(Op::Attention(attention), &[query]);
    each(Backend::one_each(0), |backend| {
        for chunk in [300, 20] {
            let output = case.run(&mut *case.compile(&backend), &[chunk], false).remove(0);
            assert_eq!(
                output.iter().position(|value| value.is_nan()),
                Some(290 * 32 + 5),
                "{backend}"
            );
        }
    });
}
