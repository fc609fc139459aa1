//! Every `farside` command and flag in the docs must exist.

use std::path::{Path, PathBuf};

use clap::error::ErrorKind;

/// A command in a page. One in a block of shell must be complete, and one in a sentence need not.
struct Mention {
    line: String,
    is_complete: bool,
}

fn mentions(page: &str) -> Vec<Mention> {
    let mut found = Vec::new();
    for (index, part) in page.replace("\\\n", " ").split("```").enumerate() {
        let is_complete = index % 2 == 1;
        let candidates: Vec<_> = match part.split_once('\n') {
            _ if !is_complete => part.split('`').skip(1).step_by(2).collect(),
            Some(("sh", block)) => {
                block.lines().flat_map(|line| line.split(['|', '(', ')'])).collect()
            }
            Some(("console", block)) => {
                block.lines().filter_map(|line| line.strip_prefix("$ ")).collect()
            }
            _ => Vec::new(),
        };
        for candidate in candidates {
            let line = [" | ", " >", " <", " #", " &"]
                .iter()
                .fold(candidate, |line, end| line.split(end).next().unwrap());
            let line = line.trim().trim_start_matches("sudo ");
            found.extend(
                line.starts_with("farside ").then(|| Mention { line: line.into(), is_complete }),
            );
        }
    }
    found
}

fn problem(command: &clap::Command, Mention { line, is_complete }: &Mention) -> Option<String> {
    let Some(words) = shlex::split(line) else { return Some("a quote is not closed".into()) };
    let error = command.clone().try_get_matches_from(words).err()?;
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => None,
        ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand => Some(error.to_string()),
        _ => is_complete.then(|| error.to_string()),
    }
}

#[test]
fn every_command_in_the_docs_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folders = ["", "docs", "deploy", "examples", "formats"].map(|folder| root.join(folder));
    let files = folders.iter().flat_map(|folder| folder.read_dir().unwrap());
    let pages: Vec<PathBuf> = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension() == Some("md".as_ref()))
        .collect();
    let command = crate::command();
    let mut count = 0;
    let mut problems = Vec::new();
    for page in pages {
        for mention in mentions(&std::fs::read_to_string(&page).unwrap()) {
            count += 1;
            let error = problem(&command, &mention);
            let first_line = error.as_ref().and_then(|error| error.lines().next());
            problems.extend(
                first_line.map(|error| format!("{}: {}: {error}", page.display(), mention.line)),
            );
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    assert!(count > 300, "only {count} commands were found");
}

#[test]
fn a_wrong_flag_or_command_is_caught() {
    let page = "Run `farside app bild`, or `farside app build`.\n\n```sh\nfarside app build . -o x.tgz\nfarside why\nfarside status | head\n```\n";
    let command = crate::command();
    let is_wrong = mentions(page)
        .iter()
        .map(|mention| problem(&command, mention).is_some())
        .collect::<Vec<_>>();
    assert_eq!(is_wrong, [true, false, true, true, false]);
}
