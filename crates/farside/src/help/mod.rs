//! Each command's example, and the reference that is written from the commands' own help.

use std::fmt::Write;

use clap::Command;

/// One on each line. The longest run of its first words that names a command says whose it is.
const EXAMPLES: &str = include_str!("examples.txt");

fn shown(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|own| !own.is_hide_set() && own.get_name() != "help")
}

fn add_examples(mut command: Command, path: &str) -> Command {
    let names: Vec<_> = shown(&command).map(|own| own.get_name().to_owned()).collect();
    let is_own = |line: &&str| {
        let rest = line.strip_prefix(path).filter(|rest| rest.is_empty() || rest.starts_with(' '));
        rest.is_some_and(|rest| !names.iter().any(|name| rest.split(' ').nth(1) == Some(name)))
    };
    let lines: String = EXAMPLES.lines().filter(is_own).map(|line| format!("\n  {line}")).collect();
    if !lines.is_empty() {
        command = command.after_help(format!("Examples:{lines}"));
    }
    command.mut_subcommands(|own| {
        let path = format!("{path} {}", own.get_name());
        add_examples(own, &path)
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
    shown(command).for_each(|own| leaves(own, format!("{path} {}", own.get_name()), all));
}

pub fn reference(mut command: Command) -> String {
    let mut page = String::from(
        "# Commands\n\n`farside reference` writes this page from the commands' help. Those that use a cluster take\n\
         `--kubeconfig`, `--context` and `-n`, as kubectl does. The exit status is 0 when done, 1 on a failure,\nand 2 for wrong usage.\n",
    );
    command.build();
    let mut all = Vec::new();
    leaves(&command, "farside".into(), &mut all);
    for (path, own) in all {
        let examples = own.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = examples.lines().skip(1).map(str::trim).collect();
        let _ = write!(
            page,
            "\n## {path}\n\n{}.\n\n```sh\n{}\n```\n",
            own.get_about().unwrap_or_default(),
            examples.join("\n")
        );
        let is_listed = |own: &&clap::Arg| {
            !own.is_hide_set() && own.get_id() != "help" && own.get_help_heading().is_none()
        };
        for (at, argument) in own.get_arguments().filter(is_listed).enumerate() {
            let mut words = argument.get_help().map(ToString::to_string).unwrap_or_default();
            let takes_value = argument.get_action().takes_values();
            let choices: Vec<_> = argument
                .get_possible_values()
                .iter()
                .map(|own| own.get_name().to_owned())
                .collect();
            words.extend(
                (takes_value && !choices.is_empty())
                    .then(|| format!(" [one of: {}]", choices.join(", "))),
            );
            let usual = argument
                .get_default_values()
                .first()
                .filter(|_| takes_value && !argument.is_hide_default_value_set());
            words.extend(usual.map(|own| format!(" [default: {}]", own.display())));
            let short = argument
                .get_short()
                .filter(|_| argument.get_long().is_some())
                .map(|own| format!("-{own}, "))
                .unwrap_or_default();
            let row = [format!("`{short}{argument}`"), words.trim().into()]
                .map(|cell| cell.replace('|', r"\|"))
                .join(" | ");
            let _ = writeln!(
                page,
                "{}| {row} |",
                if at == 0 { "\n| Argument | Meaning |\n|---|---|\n" } else { "" }
            );
        }
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_command_has_an_example_that_it_takes_and_each_argument_its_help() {
        let (command, mut all, mut faults) = (crate::command(), Vec::new(), Vec::new());
        leaves(&command, "farside".into(), &mut all);
        for (path, own) in all {
            faults.extend(own.get_after_help().is_none().then(|| format!("{path} has no example")));
            let bare =
                own.get_arguments().filter(|own| own.get_help().is_none() && !own.is_hide_set());
            faults
                .extend(bare.map(|argument| format!("{path}: {} has no help", argument.get_id())));
        }
        for line in EXAMPLES.lines() {
            let words = line.split(" >").next().unwrap().split(' ');
            faults.extend(
                command
                    .clone()
                    .try_get_matches_from(words)
                    .err()
                    .map(|why| format!("{line}: {why}")),
            );
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
