//! Markdown as steps for building elements, so that the page never parses HTML.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use serde_json::{Value, json};

/// A string is text, `[tag, attributes]` opens an element, and `null` closes the innermost one.
pub fn outline(markdown: &str) -> Vec<Value> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH;
    let mut steps = Vec::new();
    for event in Parser::new_ext(markdown, options) {
        match event {
            Event::Start(tag) => steps.push(element(tag)),
            Event::End(_) => steps.push(Value::Null),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                steps.push(json!(*text))
            }
            Event::Code(text) => steps.extend([json!(["code"]), json!(*text), Value::Null]),
            // In a chat, a line break is meant as one.
            Event::SoftBreak | Event::HardBreak => steps.extend([json!(["br"]), Value::Null]),
            Event::Rule => steps.extend([json!(["hr"]), Value::Null]),
            _ => {}
        }
    }
    steps
}

fn element(tag: Tag) -> Value {
    let is_harmless =
        |url: &str| ["https://", "http://", "mailto:"].iter().any(|scheme| url.starts_with(scheme));
    match tag {
        Tag::Paragraph => json!(["p"]),
        Tag::HtmlBlock => json!(["p", {"class": "verbatim"}]),
        Tag::Heading { level, .. } => json!([level.to_string()]),
        Tag::BlockQuote(_) => json!(["blockquote"]),
        Tag::CodeBlock(CodeBlockKind::Fenced(language)) => {
            json!(["pre", {"data-language": *language}])
        }
        Tag::CodeBlock(CodeBlockKind::Indented) => json!(["pre"]),
        Tag::List(Some(start)) => json!(["ol", {"start": start}]),
        Tag::List(None) => json!(["ul"]),
        Tag::Item => json!(["li"]),
        Tag::Table(_) => json!(["table"]),
        Tag::TableHead => json!(["tr", {"class": "head"}]),
        Tag::TableRow => json!(["tr"]),
        Tag::TableCell => json!(["td"]),
        Tag::Emphasis => json!(["em"]),
        Tag::Strong => json!(["strong"]),
        Tag::Strikethrough => json!(["del"]),
        // An image becomes a link, since loading it could tell its site what the model has read.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } if is_harmless(&dest_url) => {
            json!(["a", {"href": *dest_url, "target": "_blank", "rel": "noopener noreferrer"}])
        }
        _ => json!(["span"]),
    }
}
