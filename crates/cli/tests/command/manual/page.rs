//! What a Markdown page tells its reader to do.

#[derive(Clone, Debug)]
pub struct Line {
    pub number: usize,
    pub text: String,
}

pub enum Step {
    File {
        name: String,
        text: String,
    },
    /// Shell lines, and the output that the page shows for them, if any.
    Run {
        lines: Vec<Line>,
        shown: Vec<Line>,
    },
}

struct Block {
    language: String,
    lines: Vec<Line>,
    /// The paragraphs and headings since the block before, each joined into one line.
    prose: Vec<Line>,
}

fn blocks(markdown: &str) -> Vec<Block> {
    let mut lines =
        (1..).zip(markdown.lines()).map(|(number, it)| Line { number, text: it.into() });
    let mut blocks = Vec::new();
    let mut prose = Vec::<Line>::new();
    let mut in_paragraph = false;
    while let Some(line) = lines.next() {
        let text = line.text.trim();
        let info = text.trim_start_matches(['`', '~']);
        let fence = &text[..text.len() - info.len()];
        if fence.len() >= 3 {
            let language = info.trim().split([' ', ',']).next().unwrap_or_default().to_owned();
            let lines =
                lines.by_ref().take_while(|it| !it.text.trim().starts_with(fence)).collect();
            blocks.push(Block { language, lines, prose: std::mem::take(&mut prose) });
        } else if let Some(paragraph) = prose.last_mut().filter(|_| in_paragraph) {
            paragraph.text = format!("{} {text}", paragraph.text).trim().to_owned();
        } else if !text.is_empty() {
            prose.push(Line { number: line.number, text: text.to_owned() });
        }
        in_paragraph = !text.is_empty();
    }
    blocks
}

/// Joins each line that ends in a backslash to the next.
fn continued(lines: Vec<Line>) -> Vec<Line> {
    let mut joined = Vec::<Line>::new();
    for Line { number, text } in lines {
        match joined.last_mut().filter(|last| last.text.ends_with('\\')) {
            Some(last) => {
                last.text = format!("{} {}", last.text.trim_end_matches(['\\', ' ']), text.trim())
            }
            None => joined.push(Line { number, text: text.trim().to_owned() }),
        }
    }
    joined
}

/// Each `$ ` line with the lines up to the next.
fn transcript(lines: &[Line]) -> impl Iterator<Item = Step> {
    lines.chunk_by(|_, next| !next.text.starts_with("$ ")).filter_map(|lines| {
        let text = lines[0].text.strip_prefix("$ ")?.to_owned();
        let command = Line { text, ..lines[0] };
        Some(Step::Run { lines: vec![command], shown: lines[1..].to_vec() })
    })
}

/// The command that a paragraph ends with, before a colon.
fn introduced(paragraph: &Line) -> Option<Line> {
    let text = paragraph.text.strip_suffix("`:")?.rsplit_once('`')?.1;
    let is_command = text.starts_with("meshplan ") || text.starts_with("cargo xtask ");
    is_command.then(|| Line { text: text.to_owned(), ..*paragraph })
}

fn file(lines: &[Line]) -> Option<Step> {
    let first = lines.first()?.text.trim();
    let named = first.strip_prefix("# ").filter(|it| it.ends_with(".toml") && !it.contains(' '));
    let name = named.or(first.starts_with("format =").then_some("job.toml"))?.to_owned();
    Some(Step::File { name, text: lines.iter().map(|line| format!("{}\n", line.text)).collect() })
}

pub fn steps(markdown: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut follows_shell = false;
    for Block { language, lines, prose } in blocks(markdown) {
        let is_near = prose.len() <= 1 && !prose.iter().any(|it| it.text.starts_with('#'));
        let follows = std::mem::take(&mut follows_shell) && is_near;
        match &*language {
            _ if lines.iter().any(|line| line.text.trim_start().starts_with("$ ")) => {
                steps.extend(transcript(&continued(lines)))
            }
            "sh" | "bash" | "shell" => {
                steps.push(Step::Run { lines: continued(lines), shown: Vec::new() });
                follows_shell = true;
            }
            "text" => match (prose.last().and_then(introduced), steps.last_mut()) {
                (Some(command), _) => steps.push(Step::Run { lines: vec![command], shown: lines }),
                (None, Some(Step::Run { shown, .. })) if follows => *shown = lines,
                _ => {}
            },
            "toml" => steps.extend(file(&lines)),
            _ => {}
        }
    }
    steps
}
