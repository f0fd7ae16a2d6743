//! YAML or JSON as a tree that knows where each node stands.

use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser, StructureStyle};

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 64;

pub struct Node {
    pub span: Range<usize>,
    pub content: Content,
    /// Whether commas separate its children.
    pub flow: bool,
}

pub enum Content {
    Scalar(String),
    List(Vec<Node>),
    /// Keys and values in turn.
    Map(Vec<Node>),
    Alias,
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Content::Scalar(text) = &self.content { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Node] {
        if let Content::List(items) = &self.content { items } else { &[] }
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&Node, &Node)> {
        let nodes: &[Node] = if let Content::Map(nodes) = &self.content { nodes } else { &[] };
        nodes.as_chunks().0.iter().map(|[key, value]| (key, value))
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.pairs().find(|(name, _)| name.text() == Some(key)).map(|(_, value)| value)
    }

    pub fn at(&self, path: &[&str]) -> Option<&Node> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }
}

/// Whether the first line that counts reads `key:`, or opens a JSON object.
pub fn looks_like_yaml(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    let is_key = |key: &str| key.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    first == "---" || first.starts_with('{') || first.split_once(':').is_some_and(|(key, _)| is_key(key))
}

pub fn parse(text: &str) -> Result<Node> {
    let mut open = vec![Node { span: 0..0, content: Content::List(Vec::new()), flow: false }];
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|cause| Error::usage(format!("it is not valid YAML: {cause}")))?;
        let span = span.byte_range().unwrap_or_default();
        let node = |content, style| Node { span: span.clone(), content, flow: style == Some(StructureStyle::Flow) };
        let finished = match event {
            Event::Scalar { value, .. } => {
                let raw = text[span.clone()].trim_end();
                let is_null = matches!(raw, "" | "~" | "null");
                let content = Content::Scalar(if is_null { String::new() } else { value.into_owned() });
                Node { span: span.start..span.start + raw.len(), content, flow: false }
            }
            Event::Alias { .. } => node(Content::Alias, None),
            Event::SequenceStart { .. } | Event::MappingStart { .. } if open.len() > MAX_DEPTH => {
                return Err(Error::usage(format!("it is nested more than {MAX_DEPTH} levels deep")));
            }
            Event::SequenceStart { style, .. } => {
                open.push(node(Content::List(Vec::new()), Some(style)));
                continue;
            }
            Event::MappingStart { style, .. } => {
                open.push(node(Content::Map(Vec::new()), Some(style)));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let mut closed = open.pop().expect("the parser pairs starts and ends");
                if closed.flow {
                    closed.span.end = span.start + 1;
                }
                closed
            }
            _ => continue,
        };
        let parent = open.last_mut().expect("the list of documents stays open");
        if !finished.span.is_empty() {
            parent.span.end = finished.span.end;
        }
        if let Content::List(children) | Content::Map(children) = &mut parent.content {
            children.push(finished);
        }
    }
    let Some(Node { content: Content::List(mut documents), .. }) = open.pop() else { unreachable!("pushed above") };
    documents.retain(|document| document.text() != Some(""));
    match <[Node; 1]>::try_from(documents) {
        Ok([root]) => Ok(root),
        Err(documents) => Err(Error::usage(format!("it holds {} YAML documents, not one", documents.len()))),
    }
}
