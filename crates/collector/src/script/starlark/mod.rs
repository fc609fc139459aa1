//! The scripts of `event-starlark`.

// starlark's derive macros implement its unsafe traits.
#[allow(unsafe_code)]
mod event;
mod math;
#[allow(unsafe_code)]
mod time;

use std::collections::HashMap;

use farside_api::{Error, Result, permanent};
use starlark::environment::{FrozenModule, GlobalsBuilder, LibraryExtension, Module};
use starlark::eval::{Evaluator, ReturnFileLoader};
use starlark::syntax::{AstModule, Dialect};
use starlark::values::list::ListRef;
use starlark::values::tuple::TupleRef;

use self::event::StarlarkEvent;
use super::Data;
use super::child::Compiled;

/// Garbage is collected once the heap has grown by this, or has doubled.
const GARBAGE_BYTES: usize = 1 << 20;

/// One line, which names the place and quotes none of the script.
fn describe(error: &starlark::Error) -> Error {
    let line = error.span().map(|span| span.resolve_span().begin.line + 1);
    let place = line.map_or(String::new(), |line| format!("line {line}: "));
    permanent!("{place}{}", error.without_diagnostic())
}

fn library(name: &str, members: fn(&mut GlobalsBuilder)) -> Result<FrozenModule> {
    let globals = GlobalsBuilder::new().with(|builder| builder.namespace(name, members)).build();
    FrozenModule::from_globals(&globals).map_err(|_| permanent!("cannot load {name}.star"))
}

pub(super) fn compile(source: String) -> Result<Compiled> {
    let dialect = Dialect { enable_keyword_only_arguments: true, ..Dialect::Standard };
    let parse = move |source| AstModule::parse("script", source, &dialect);
    let extensions = [LibraryExtension::Print, LibraryExtension::SetType];
    let globals = GlobalsBuilder::extended_by(&extensions).with(event::functions).build();
    let libraries = [library("math", math::members)?, library("time", time::members)?];
    let modules = HashMap::from_iter(["math.star", "time.star"].into_iter().zip(&libraries));
    // It is never frozen, as scripts keep what they have seen in a global, such as `cache`.
    let module = Module::new();
    {
        let loader = ReturnFileLoader { modules: &modules };
        let mut evaluator = Evaluator::new(&module);
        evaluator.set_loader(&loader);
        let evaluated = parse(source).and_then(|ast| evaluator.eval_module(ast, &globals));
        evaluated.map_err(|error| describe(&error))?;
    }
    module.get("apply").ok_or(permanent!("it has no function apply(*events); define one"))?;
    let mut collect_at = GARBAGE_BYTES;
    Ok(Box::new(move |data| {
        if module.heap().allocated_bytes() > collect_at {
            // The evaluator collects only before a statement at the top of a module.
            let statement = parse("len([])".into());
            let _ = statement.and_then(|ast| Evaluator::new(&module).eval_module(ast, &globals));
            collect_at = 2 * module.heap().allocated_bytes() + GARBAGE_BYTES;
        }
        apply(&module, data)
    }))
}

/// As in gnmic, the events go on as they are if the script fails, or returns no list.
fn apply(module: &Module, data: Data) -> Result<Data> {
    let given = data.events.iter().map(|event| StarlarkEvent::alloc(event, module.heap()));
    let given = Vec::from_iter(given);
    let function = module.get("apply").unwrap_or_default();
    let outcome = Evaluator::new(module).eval_function(function, &given, &[]);
    let returned = outcome.as_ref().ok().and_then(|value| {
        let list = ListRef::from_value(*value).map(|list| list.content());
        list.or(TupleRef::from_value(*value).map(|tuple| tuple.content()))
    });
    let events = returned.unwrap_or(&given).iter().filter_map(|value| StarlarkEvent::read(*value));
    let text = outcome.err().map(|error| describe(&error).to_string().into()).unwrap_or_default();
    Ok(Data { events: events.collect::<Result<_>>()?, text, ..Data::default() })
}
