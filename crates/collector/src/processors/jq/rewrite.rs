//! Makes a parsed program mean in jaq what it means in jq.

use farside_api::Result;
use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Pattern, Term};
use jaq_core::ops::Math;
use jaq_core::path::Part;

use crate::config::unsupported;

/// With `def`, these could recurse without end, and a stack overflow ends the process.
const LOOPS: [&str; 5] = ["repeat", "range", "while", "until", "combinations"];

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
        Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) | Term::Var(_) | Term::Def(..) => {
            Vec::new()
        }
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

pub(super) fn rewrite(term: &mut Node) -> Result<()> {
    let is_loop =
        |name: &str, arity: usize| LOOPS.contains(&name) || (name == "recurse" && arity > 0);
    match term {
        Term::Def(..) => return Err(unsupported("jq that defines functions")),
        Term::Call(name, arguments) if is_loop(name, arguments.len()) => {
            return Err(unsupported(&format!("jq that loops, as with {name}")));
        }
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
    children(term).into_iter().try_for_each(rewrite)
}
