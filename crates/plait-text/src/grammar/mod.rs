//! Holds a reply to a JSON schema or a tool choice, with `llguidance`.

mod lark;
mod limits;

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use self::lark::Lark;
use self::limits::Rigour;
use crate::dialect::Dialect;
use crate::reply::Rules;
use crate::{Error, OutputFormat, Result, Tokenizer, ToolChoice};

/// Which tokens one reply may go on with. A clone follows another reply.
pub struct Grammar {
    matcher: Matcher,
    tokenizer: Arc<Tokenizer>,
    unenforced: Vec<String>,
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        let Self { matcher, tokenizer, unenforced } = self;
        Self {
            matcher: matcher.deep_clone(),
            tokenizer: tokenizer.clone(),
            unenforced: unenforced.clone(),
        }
    }
}

/// `llguidance` follows its reason with the whole grammar.
fn reason(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().chars().take(300).collect()
}

fn failure(error: impl ToString) -> Error {
    Error::Grammar(reason(error))
}

impl Grammar {
    /// The parts of the schemas that a reply may break, since they cannot be enforced.
    pub fn unenforced(&self) -> &[String] {
        &self.unenforced
    }

    /// Whether `token` may come next. This is much quicker than [`Self::mask`].
    pub fn allows(&mut self, token: u32) -> Result<bool> {
        let is_over = self.matcher.is_stopped();
        if self.tokenizer.stop_tokens().contains(&token) {
            return Ok(is_over || self.matcher.is_accepting().map_err(failure)?);
        }
        let has_text = !self.tokenizer.token_bytes(token).is_empty();
        Ok(!is_over && has_text && self.matcher.validate_tokens(&[token]).map_err(failure)? == 1)
    }

    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        for (token, logit) in logits.iter_mut().enumerate() {
            if token >= allowed.len() || !allowed.get(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    /// Goes on with `token`, which has to be allowed.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if !self.allows(token)? {
            return Err(Error::Grammar(format!("it does not allow the token {token} here")));
        } else if self.tokenizer.stop_tokens().contains(&token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(failure)
    }
}

/// A vocabulary, indexed for grammars.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    /// The dialect's own tags are text to a grammar, as they are to the parser.
    pub fn new(tokenizer: &Tokenizer, dialect: &Dialect) -> Result<Self, String> {
        let stops = tokenizer.stop_tokens();
        let word = |token: u32| match tokenizer.token_bytes(token) {
            bytes
                if stops.contains(&token)
                    || (tokenizer.is_control(token) && !dialect.spells(bytes)) =>
            {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            bytes if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..tokenizer.vocabulary_size() as u32).map(word).collect();
        let stop = *stops.first().ok_or("the model has no token that ends a reply")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, stop), &words);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(stops)));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(reason)?;
        // Verbose errors quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// Compiles the strictest grammar that works.
    pub fn compile(
        &self,
        rules: &Rules,
        can_think: bool,
        choice: &ToolChoice,
        format: &OutputFormat,
    ) -> Result<Grammar> {
        if matches!(format, OutputFormat::JsonSchema(schema) if !schema.is_object() && *schema != true)
        {
            return Err(Error::Grammar("it is not a JSON object".into()));
        }
        let attempt = |rigour| {
            let (source, mut unenforced) = Lark::reply(rules, can_think, choice, format, rigour);
            let parser =
                self.0.create_parser(TopLevelGrammar::from_lark(source)).map_err(reason)?;
            let mut matcher = Matcher::new(Ok(parser));
            // Some limits are met only by the first mask.
            matcher.compute_mask_or_eos().map_err(reason)?;
            unenforced.extend(matcher.grammar_warnings());
            Ok(Grammar { matcher, tokenizer: rules.tokenizer.clone(), unenforced })
        };
        let looser = |rigour| {
            move |problem: String| {
                let mut grammar: Grammar = attempt(rigour).map_err(|_: String| problem.clone())?;
                grammar.unenforced.push(problem);
                Ok(grammar)
            }
        };
        attempt(Rigour::Limits)
            .or_else(looser(Rigour::Shapes))
            .or_else(looser(Rigour::Names))
            .map_err(Error::Grammar)
    }
}
