//! The README and the pages of docs/, taken apart.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub(crate) struct Page {
    pub(crate) path: PathBuf,
    /// Each fenced block's language and text.
    pub(crate) blocks: Vec<(String, String)>,
    /// What stands between single backticks.
    pub(crate) spans: Vec<String>,
    pub(crate) links: Vec<String>,
    /// The headings, as a link names them.
    pub(crate) anchors: Vec<String>,
}

pub(crate) fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub(crate) fn pages() -> Vec<Page> {
    ["docs", "docs/guides"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(root().join(folder)).unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "md"))
        .chain([root().join("README.md")])
        .map(Page::read)
        .collect()
}

impl Page {
    pub(crate) fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap();
        let mut page = Self {
            path,
            ..Self::default()
        };
        let mut inner = String::new();
        let mut language = String::new();
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => {
                    language = info.split(',').next().unwrap().to_owned();
                    inner.clear();
                }
                Event::Start(Tag::Heading { .. }) => inner.clear(),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Text(text) => inner += &text,
                Event::Code(code) => {
                    inner += &code;
                    page.spans.push(code.into_string());
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push((language.clone(), inner.clone()));
                }
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&inner)),
                _ => {}
            }
        }
        page
    }

    /// The path within docs/, or else the file's name.
    pub(crate) fn name(&self) -> &str {
        let path = &self.path;
        let name = (path.strip_prefix(root().join("docs"))).or(path.strip_prefix(root()));
        name.unwrap().to_str().unwrap()
    }

    pub(crate) fn blocks_in(&self, wanted: &str) -> impl Iterator<Item = &str> {
        let blocks = self.blocks.iter();
        blocks.filter_map(move |(language, text)| (language == wanted).then_some(text.as_str()))
    }
}

fn anchor(heading: &str) -> String {
    let dashed = heading.to_lowercase().replace(' ', "-");
    dashed.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
}
