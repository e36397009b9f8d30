//! Which of a repository's files a name means.

use crate::checkpoint::shards::{self, Split};

/// What a bare name means, nearest to Q4_K_M first.
const QUANTS: &str = "Q4_K_M Q4_K Q4_K_S Q4_K_L Q4_K_XL IQ4_XS IQ4_NL Q4_1 Q4_0 MXFP4 MXFP4_MOE \
    Q5_K_S Q5_K_M Q5_K Q5_K_L Q5_K_XL Q5_0 Q5_1 Q3_K_XL Q3_K_L Q3_K_M Q3_K IQ3_M Q6_K Q6_K_L \
    Q6_K_XL Q3_K_S IQ3_S IQ3_XS IQ3_XXS Q8_0 Q8_K_XL Q2_K_XL Q2_K_L Q2_K Q2_K_S IQ2_M IQ2_S IQ2_XS \
    IQ2_XXS BF16 F16 FP16 F32 FP32 IQ1_M IQ1_S";

/// The file that stands for the model that `tag` picks among `names`.
pub fn model<'a>(names: &[&'a str], tag: Option<&str>) -> Result<&'a str, String> {
    let found = match tag {
        Some(tag) => tagged(&candidates(names), tag),
        None => {
            let models = shards::models(names.iter().copied());
            let ggufs: Vec<_> =
                models.iter().copied().filter(|name| name.ends_with(".gguf")).collect();
            let mut by_quant = QUANTS.split(' ').map(|quant| tagged(&ggufs, quant));
            by_quant.find(|found| !found.is_empty()).unwrap_or(models)
        }
    };
    let choices = |models: &[&str]| {
        models.iter().map(|model| tag_of(names, model)).collect::<Vec<_>>().join(", ")
    };
    match (&found[..], tag, &candidates(names)[..]) {
        ([model], _, _) => Ok(model),
        ([], None, _) => Err("the repository has no GGUF, safetensors or .pth file".to_owned()),
        ([], Some(tag), [] | ["model.safetensors"]) => {
            Err(format!("the repository has no GGUF files; leave out :{tag}"))
        }
        ([], Some(tag), all) => {
            Err(format!("the repository has no {tag}; it has {}", choices(all)))
        }
        _ => Err(format!("several files fit; after a colon, name one of {}", choices(&found))),
    }
}

/// Every file that a tag can pick.
pub fn candidates<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let is_model = |name: &&str| {
        shards::is_gguf_model(name)
            || name.ends_with(".pth")
            || name.ends_with(".safetensors") && !name.contains("-of-")
    };
    names.iter().copied().filter(is_model).collect()
}

/// A short tag that picks `model` and nothing else.
pub fn tag_of(names: &[&str], model: &str) -> String {
    let candidates = candidates(names);
    let quants = QUANTS.split(' ').flat_map(|quant| [quant.to_owned(), format!("UD-{quant}")]);
    let mut fitting = quants.filter(|quant| has_word(model, quant));
    fitting.find(|quant| tagged(&candidates, quant) == [model]).unwrap_or_else(|| model.to_owned())
}

/// The model with that file name, or those with that word in their names.
fn tagged<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    if let Some(model) = models.iter().find(|model| **model == tag) {
        return vec![model];
    }
    // A plain quantisation wins over the "dynamic" one of the same name.
    let found = models.iter().copied().filter(|model| has_word(model, tag));
    let (dynamic, plain): (Vec<_>, _) =
        found.partition(|model| has_word(model, &format!("UD-{tag}")));
    if plain.is_empty() { dynamic } else { plain }
}

/// Whether `word` stands alone in `name`: Q4_K is not in Q4_K_M, nor F16 in BF16.
fn has_word(name: &str, word: &str) -> bool {
    let name = Split::parse(name).map_or(name, |split| split.stem).to_ascii_uppercase();
    name.match_indices(&word.to_ascii_uppercase()).any(|(start, word)| {
        let after = name[start + word.len()..].chars().next();
        !name[..start].ends_with(|c: char| c.is_ascii_alphanumeric())
            && after.is_none_or(|c| "-./".contains(c))
    })
}
