use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

/// Each token's probability, by the definitions: in `f64`, with a full sort.
fn naive(logits: &[f32], sampling: &Sampling, prompt: &[u32], reply: &[u32]) -> Vec<f64> {
    let penalised = logits.iter().zip(0..).map(|(&logit, token)| {
        let count = reply.iter().filter(|&&seen| seen == token).count() as f32;
        let factor = sampling.repetition_penalty;
        let repeated = count > 0.0 || prompt.contains(&token);
        let logit = if repeated { (logit / factor).min(logit * factor) } else { logit };
        logit - (count.min(1.0) * sampling.presence_penalty + count * sampling.frequency_penalty)
    });
    let logits: Vec<f64> = penalised.map(f64::from).collect();
    let peak = logits.iter().copied().fold(f64::MIN, f64::max);
    if sampling.temperature == 0.0 || sampling.top_k == 1 {
        let best = logits.iter().position(|&logit| logit == peak).unwrap();
        return (0..logits.len()).map(|token| f64::from(token == best)).collect();
    }
    let temperature = f64::from(sampling.temperature);
    let weights: Vec<f64> = logits.iter().map(|x| ((x - peak) / temperature).exp()).collect();
    let mut sorted = weights.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if let Some(&edge) = sorted.get(sampling.top_k.wrapping_sub(1)) {
        sorted.retain(|&weight| weight >= edge);
    }
    let mut needed = f64::from(sampling.top_p) * sorted.iter().sum::<f64>();
    let edge = sorted.iter().find(|&&weight| {
        needed -= weight;
        needed <= 0.0
    });
    let least = edge.or(sorted.last()).unwrap().max(sampling.min_p.into());
    let total: f64 = weights.iter().filter(|&&weight| weight >= least).sum();
    weights.iter().map(|&weight| if weight >= least { weight / total } else { 0.0 }).collect()
}

prop_compose! {
    fn any_sampling()(
        temperature in select(&[0.0, 1e-6, 0.3, 0.7, 1.0, 5.0][..]),
        top_k in select(&[0, 0, 0, 1, 2, 5, 20, 300, usize::MAX][..]),
        top_p in select(&[1.0, 1.0, 0.0, 0.31, 0.83, 0.97][..]),
        min_p in select(&[0.0, 0.0, 0.01, 0.3, 1.0][..]),
        repetition_penalty in select(&[1.0, 1.0, 1.3][..]),
        presence_penalty in select(&[0.0, 0.0, 1.5, -0.5][..]),
        frequency_penalty in select(&[0.0, 0.0, 0.7][..]),
        seed in any::<u64>(),
    ) -> Sampling {
        Sampling {
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
            frequency_penalty, seed,
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn draws_what_the_definitions_say(
        sampling in any_sampling(),
        vocabulary in prop_oneof![1..20_usize, 1..4000_usize],
        spread in select(&[0.5_f32, 4.0, 40.0][..]),
        // Coarse logits tie often.
        levels in select(&[8.0_f32, 4096.0][..]),
    ) {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(sampling.seed);
        let logits: Vec<f32> = (0..vocabulary)
            .map(|_| ((random.random::<f32>().powi(4) - 0.5) * levels).round() / levels * spread)
            .collect();
        let prompt: Vec<u32> = (0..vocabulary as u32).step_by(3).collect();
        let mut sampler = Sampler::new(sampling, vocabulary, &prompt).unwrap();
        let mut helped = Sampler::new(sampling, vocabulary, &prompt).unwrap();
        let peaks: Vec<f32> = logits.chunks(BLOCK).map(logits::peak).collect();
        let mut reply = Vec::new();
        for position in 0..8 {
            let shares = naive(&logits, &sampling, &prompt, &reply);
            let token = sampler.sample(&logits, position);
            let start: f64 = shares[..token as usize].iter().sum();
            let (share, chance) = (shares[token as usize], chance(sampling.seed, position));
            prop_assert!(share > 0.0 && (start - 1e-5..start + share + 1e-5).contains(&chance));
            let row = Logits { values: &logits, peaks: Some(&peaks) };
            prop_assert_eq!(helped.choose(None, None, row, position).unwrap(), token);
            reply.push(token);
        }
    }
}

#[test]
fn positions_and_seeds_draw_independently() {
    let mut cells = [[0; 4]; 4];
    let quarter = |seed, position| (chance(seed, position) * 4.0) as usize;
    for (seed, position) in (0..100).flat_map(|seed| (0..80).map(move |at| (2 * seed, 2 * at))) {
        cells[quarter(seed, position)][quarter(seed, position + 1)] += 1;
        cells[quarter(seed, position + 1)][quarter(seed + 1, position)] += 1;
    }
    assert!(cells.as_flattened().iter().all(|count| (880..1120).contains(count)), "{cells:?}");
}

#[test]
fn with_peaks_only_the_blocks_that_matter_are_read() {
    // If the other blocks were read, they would win.
    let mut values = [[50.0; BLOCK], [0.0; BLOCK], [f32::NAN; BLOCK]].concat().repeat(2);
    values[4 * BLOCK + 7] = 9.0;
    let both = Logits { values: &values, peaks: Some(&[0.0, 0.0, f32::NAN, -9.0, 9.0, -9.0]) };
    let [first, second] = [0, 1].map(|row| both.rows(row..row + 1, 3 * BLOCK));
    assert!(!first.are_finite() && second.are_finite());
    for sampling in
        [Sampling::GREEDY, Sampling { temperature: 1.0, min_p: 0.1, ..Sampling::GREEDY }]
    {
        let mut sampler = Sampler::new(sampling, 3 * BLOCK, &[]).unwrap();
        assert_eq!(sampler.choose(None, None, second, 0).unwrap() as usize, BLOCK + 7);
    }
}

#[test]
fn extreme_logits_give_a_valid_token() {
    let sampling = Sampling { temperature: 1e-30, top_p: 0.5, ..Sampling::GREEDY };
    let mut sampler =
        Sampler::new(Sampling { repetition_penalty: 0.01, ..sampling }, 3, &[0, 1, 9]).unwrap();
    assert_eq!(sampler.sample(&[f32::MIN, f32::MAX, 0.0], 0), 1);
}

#[test]
fn senseless_settings_are_named() {
    let error = Sampling { top_p: f32::NAN, ..Sampling::GREEDY }.check().unwrap_err();
    assert_eq!(error.to_string(), "top-p must be from 0 to 1, not NaN");
}
