//! Each command's example, and the reference that is written from the commands' own help.

use std::fmt::Write;

use clap::Command;

/// One on each line. The longest run of its first words that names a command says whose it is.
const EXAMPLES: &str = include_str!("examples.txt");

fn visible_subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|child| !child.is_hide_set() && child.get_name() != "help")
}

fn add_examples(mut command: Command, path: &str) -> Command {
    let names: Vec<_> =
        visible_subcommands(&command).map(|child| child.get_name().to_owned()).collect();
    let belongs_here = |line: &&str| {
        let rest = line.strip_prefix(path).filter(|rest| rest.is_empty() || rest.starts_with(' '));
        rest.is_some_and(|rest| !names.iter().any(|name| rest.split(' ').nth(1) == Some(name)))
    };
    let lines: String =
        EXAMPLES.lines().filter(belongs_here).map(|line| format!("\n  {line}")).collect();
    if !lines.is_empty() {
        command = command.after_help(format!("Examples:{lines}"));
    }
    command.mut_subcommands(|child| {
        let path = format!("{path} {}", child.get_name());
        add_examples(child, &path)
    })
}

pub fn with_examples(command: Command) -> Command {
    add_examples(command, "farside")
}

/// Each command that does something itself, with the words that lead to it.
fn leaves<'a>(command: &'a Command, path: String, all: &mut Vec<(String, &'a Command)>) {
    if !command.is_subcommand_required_set() {
        all.push((path.clone(), command));
    }
    visible_subcommands(command)
        .for_each(|child| leaves(child, format!("{path} {}", child.get_name()), all));
}

pub fn reference(mut command: Command) -> String {
    let mut page = String::from(
        "# Commands\n\n`farside reference` writes this page from the commands' help. Those that use a cluster take\n\
         `--kubeconfig`, `--context` and `-n`, as kubectl does. The exit status is 0 when done, 1 on a failure,\nand 2 for wrong usage.\n",
    );
    command.build();
    let mut all = Vec::new();
    leaves(&command, "farside".into(), &mut all);
    for (path, leaf) in all {
        let examples = leaf.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = examples.lines().skip(1).map(str::trim).collect();
        let about = leaf.get_about().unwrap_or_default();
        let _ = write!(page, "\n## {path}\n\n{about}.\n\n```sh\n{}\n```\n", examples.join("\n"));
        let is_listed = |argument: &&clap::Arg| {
            !argument.is_hide_set()
                && argument.get_id() != "help"
                && argument.get_help_heading().is_none()
        };
        for (at, argument) in leaf.get_arguments().filter(is_listed).enumerate() {
            let mut words = argument.get_help().map(ToString::to_string).unwrap_or_default();
            let takes_value = argument.get_action().takes_values();
            let choices = argument.get_possible_values();
            let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            let has_choices = takes_value && !choices.is_empty();
            words.extend(has_choices.then(|| format!(" [one of: {}]", choices.join(", "))));
            let shows_default = takes_value && !argument.is_hide_default_value_set();
            let default = argument.get_default_values().first().filter(|_| shows_default);
            words.extend(default.map(|value| format!(" [default: {}]", value.display())));
            let short = argument.get_short().filter(|_| argument.get_long().is_some());
            let short = short.map(|short| format!("-{short}, ")).unwrap_or_default();
            let cells = [format!("`{short}{argument}`"), words.trim().into()];
            let row = cells.map(|cell| cell.replace('|', r"\|")).join(" | ");
            let header = if at == 0 { "\n| Argument | Meaning |\n|---|---|\n" } else { "" };
            let _ = writeln!(page, "{header}| {row} |");
        }
    }
    page
}

#[cfg(test)]
mod docs_tests;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_has_an_example_that_it_takes_and_each_argument_its_help() {
        let command = crate::command();
        let mut all = Vec::new();
        let mut problems = Vec::new();
        leaves(&command, "farside".into(), &mut all);
        for (path, leaf) in all {
            problems
                .extend(leaf.get_after_help().is_none().then(|| format!("{path} has no example")));
            let bare = leaf
                .get_arguments()
                .filter(|argument| argument.get_help().is_none() && !argument.is_hide_set());
            problems
                .extend(bare.map(|argument| format!("{path}: {} has no help", argument.get_id())));
        }
        for line in EXAMPLES.lines() {
            let words = line.split(" >").next().unwrap().split(' ');
            let error = command.clone().try_get_matches_from(words).err();
            problems.extend(error.map(|why| format!("{line}: {why}")));
        }
        assert!(problems.is_empty(), "{}", problems.join("\n"));
    }
}
