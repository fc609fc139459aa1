//! `cel.bind`, and the libraries `sets` and `regex`, which Go's CEL has and the `cel` crate lacks.

use std::sync::Arc;

use cel::common::ast::{ComprehensionExpr, Expr, ListExpr};
use cel::objects::OptionalValue;
use cel::{Context, DeclarationError, ExecutionError, IdedExpr, Value};
use regex::Regex;

use crate::Error;

type List = Arc<Vec<Value>>;
type Text = Arc<String>;

/// Makes `cel.bind(name, value, result)` a loop over nothing, whose accumulator is the name.
pub(crate) fn expand_bind(node: &mut IdedExpr) -> Result<(), Error> {
    let Expr::Call(call) = &mut node.expr else { return Ok(()) };
    let target = call.target.as_ref().map(|target| &target.expr);
    if call.func_name != "bind" || !matches!(target, Some(Expr::Ident(name)) if name == "cel") {
        return Ok(());
    }
    let Ok([IdedExpr { expr: Expr::Ident(name), .. }, accu_init, result]) =
        <[IdedExpr; 3]>::try_from(std::mem::take(&mut call.args))
    else {
        return Err(Error::Invalid("cel.bind takes a name, its value and a result".into()));
    };
    let nothing = || IdedExpr { id: 0, expr: Expr::List(ListExpr::new(Vec::new())) };
    node.expr = Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_range: nothing(),
        iter_var: "@unused".into(),
        iter_var2: None,
        accu_var: name,
        accu_init,
        loop_cond: nothing(),
        loop_step: nothing(),
        result,
    }));
    Ok(())
}

fn compile(pattern: &str) -> Result<Regex, ExecutionError> {
    Regex::new(pattern).map_err(|_| ExecutionError::function_error("regex", "it is not valid"))
}

/// Of each match, its group if the pattern has one.
fn extract_all(text: &str, pattern: &str) -> Result<Vec<Value>, ExecutionError> {
    let pattern = compile(pattern)?;
    let group = usize::from(pattern.captures_len() > 1);
    let found = pattern.captures_iter(text).filter_map(|groups| groups.get(group));
    Ok(found.map(|found| found.as_str().into()).collect())
}

/// The replacement names a group as `\1`.
fn replace(text: Text, pattern: Text, replacement: Text) -> Result<Value, ExecutionError> {
    let replacement = replacement.replace('$', "$$");
    let replacement =
        compile(r"\\(?:([0-9])|(\\))")?.replace_all(&replacement, |escape: &regex::Captures| {
            escape.get(1).map_or("\\".into(), |digit| format!("${{{}}}", digit.as_str()))
        });
    Ok(compile(&pattern)?.replace_all(&text, &*replacement).into_owned().into())
}

pub(crate) fn attach(context: &mut Context) -> Result<(), DeclarationError> {
    let contains = |all: &List, part: &List| part.iter().all(|item| all.contains(item));
    context.add_function("sets.contains", move |a: List, b: List| contains(&a, &b))?;
    context.add_function("sets.equivalent", move |a: List, b: List| {
        contains(&a, &b) && contains(&b, &a)
    })?;
    context.add_function("sets.intersects", |a: List, b: List| {
        a.iter().any(|item| b.contains(item))
    })?;
    context.add_function("regex.replace", replace)?;
    context.add_function("regex.extractAll", |text: Text, pattern: Text| {
        extract_all(&text, &pattern).map(Value::from)
    })?;
    context.add_function("regex.extract", |text: Text, pattern: Text| {
        let first = extract_all(&text, &pattern)?.into_iter().next();
        Ok::<_, ExecutionError>(Value::Opaque(Arc::new(
            first.map_or(OptionalValue::none(), OptionalValue::of),
        )))
    })
}
