//! Makes a parsed program mean in jaq what it means in jq, and finds out what it reads.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Pattern, Term};
use jaq_core::ops::Math;
use jaq_core::path::Part;

type Node<'a> = Term<&'a str>;

/// The function of the prelude that also makes the maps on the way to what is assigned.
fn assignment(operator: &BinaryOp<&str>) -> Option<&'static str> {
    Some(match operator {
        BinaryOp::Assign => "_assign",
        BinaryOp::Update => "_update",
        BinaryOp::UpdateAlt => "_update_absent",
        BinaryOp::UpdateMath(Math::Add) => "_update_add",
        BinaryOp::UpdateMath(Math::Sub) => "_update_subtract",
        BinaryOp::UpdateMath(Math::Mul) => "_update_multiply",
        BinaryOp::UpdateMath(Math::Div) => "_update_divide",
        BinaryOp::UpdateMath(Math::Rem) => "_update_remainder",
        _ => return None,
    })
}

fn terms_in<'t, 'a>(pattern: &'t mut Pattern<&'a str>) -> Vec<&'t mut Node<'a>> {
    match pattern {
        Pattern::Var(_) => Vec::new(),
        Pattern::Arr(items) => items.iter_mut().flat_map(terms_in).collect(),
        Pattern::Obj(fields) => fields
            .iter_mut()
            .flat_map(|(key, value)| terms_in(value).into_iter().chain([key]))
            .collect(),
    }
}

fn children<'t, 'a>(term: &'t mut Node<'a>) -> Vec<&'t mut Node<'a>> {
    match term {
        Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) | Term::Var(_) => Vec::new(),
        Term::Def(definitions, rest) => definitions
            .iter_mut()
            .map(|definition| &mut definition.body)
            .chain([&mut **rest])
            .collect(),
        Term::Str(_, parts) => {
            let inner =
                |part: &'t mut _| if let StrPart::Term(term) = part { Some(term) } else { None };
            parts.iter_mut().filter_map(inner).collect()
        }
        Term::Arr(inner) => Vec::from_iter(inner.as_deref_mut()),
        Term::Obj(fields) => {
            fields.iter_mut().flat_map(|(key, value)| value.iter_mut().chain([key])).collect()
        }
        Term::Neg(inner) | Term::Label(_, inner) => vec![inner],
        Term::BinOp(left, BinaryOp::Pipe(Some(pattern)), right) => {
            terms_in(pattern).into_iter().chain([&mut **left, right]).collect()
        }
        Term::BinOp(left, _, right) => vec![left, right],
        Term::Fold(_, source, pattern, steps) => {
            terms_in(pattern).into_iter().chain(steps).chain([&mut **source]).collect()
        }
        Term::TryCatch(body, handler) => {
            handler.as_deref_mut().into_iter().chain([&mut **body]).collect()
        }
        Term::IfThenElse(arms, otherwise) => arms
            .iter_mut()
            .flat_map(|(test, body)| [test, body])
            .chain(otherwise.as_deref_mut())
            .collect(),
        Term::Call(_, arguments) => arguments.iter_mut().collect(),
        Term::Path(start, path) => {
            let bounds = path.0.iter_mut().flat_map(|(part, _)| match part {
                Part::Index(index) => [Some(index), None],
                Part::Range(from, to) => [from.as_mut(), to.as_mut()],
            });
            bounds.flatten().chain([&mut **start]).collect()
        }
    }
}

pub(super) fn rewrite(term: &mut Node) {
    match term {
        // jq prints a whole float with no point.
        Term::Str(_, parts) => {
            for part in parts {
                if let StrPart::Term(inner) = part {
                    let value = std::mem::replace(inner, Term::Id).into();
                    *inner = Term::BinOp(
                        value,
                        BinaryOp::Pipe(None),
                        Term::Call("_whole", Vec::new()).into(),
                    );
                }
            }
        }
        Term::BinOp(place, operator, value) => {
            if let Some(function) = assignment(operator) {
                let arguments = [place, value].map(|side| std::mem::replace(&mut **side, Term::Id));
                *term = Term::Call(function, arguments.into());
            }
        }
        _ => {}
    }
    children(term).into_iter().for_each(rewrite)
}

fn reads_clock(term: &mut Node) -> bool {
    matches!(term, Term::Call("now", _)) || children(term).into_iter().any(reads_clock)
}

/// Whether all that it reads of its input, an event, is `.name` and `.tags`. In doubt, it is not.
pub(super) fn depends_only_on_series(term: &mut Node) -> bool {
    let is_series = |part: &Part<Node>| {
        matches!(part, Part::Index(Term::Str(None, text))
            if matches!(text[..], [StrPart::Str("name" | "tags")]))
    };
    match term {
        Term::BinOp(left, BinaryOp::Pipe(None), right) => {
            depends_only_on_series(left) && !reads_clock(right)
        }
        Term::Path(start, path) if matches!(**start, Term::Id) => {
            path.0.first().is_some_and(|(part, _)| is_series(part))
                && children(term).into_iter().rev().skip(1).all(depends_only_on_series)
        }
        Term::BinOp(_, operator, _) if assignment(operator).is_some() => false,
        Term::Call("true" | "false" | "null", _) => true,
        Term::Num(_)
        | Term::Str(None, _)
        | Term::Arr(_)
        | Term::Neg(_)
        | Term::Path(..)
        | Term::BinOp(..)
        | Term::IfThenElse(_, Some(_)) => children(term).into_iter().all(depends_only_on_series),
        _ => false,
    }
}
