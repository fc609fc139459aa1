use proptest::prelude::*;
use serde_json::json;

use super::*;

fn evaluate(text: &str) -> Result<Value, Error> {
    let conditions =
        json!([{"type": "Synced", "status": "False"}, {"type": "Ready", "status": "True"}]);
    let variables = json!({
        "metadata": {"generation": 2},
        "status": {"phase": "Up", "peers": 3, "password": "hunter2", "conditions": conditions},
        "many": (0..1000).collect::<Vec<_>>(),
    });
    Expression::compile(text)?.evaluate(&variables)
}

#[test]
fn what_flux_users_write_gives_its_result() {
    for (text, expected) in [
        ("status.conditions.filter(e, e.type == 'Ready').all(e, e.status == 'True')", json!(true)),
        ("status.conditions.exists(c, c.type == 'Synced' && c.status == 'True')", json!(false)),
        (
            "has(status.phase) && status.phase in ['Up', 'Running'] && !has(status.gone)",
            json!(true),
        ),
        ("status.peers - 1 == metadata.generation", json!(true)),
        ("status.?gone.orValue('none') + status.phase.lowerAscii()", json!("noneup")),
        ("status.phase.matches('^U') ? {'n': [optional.of(2).value()]} : {}", json!({"n": [2]})),
        ("many.filter(n, n % 2 == 0).map(n, n + 1).size()", json!(500)),
    ] {
        assert_eq!(evaluate(text), Ok(expected), "{text}");
    }
}

#[test]
fn nothing_runs_away() {
    let doubling = |step: &str| format!("['text']{}.size()", format!(".map(x, {step})").repeat(30));
    for text in [
        "many.all(a, many.all(b, many.all(c, a + b + c >= 0))) || true".into(),
        "many.all(a, many.all(b, many.all(c, true)))".into(),
        doubling("x + x"),
        doubling("[x, x]"),
        doubling("optional.of({'a': x, 'b': x})"),
        doubling("x.replace('', x)"),
    ] {
        assert_eq!(evaluate(&text), Err(Error::TooCostly), "{text}");
    }
    for text in [
        "1+".repeat(4000) + "1",
        "(".repeat(4000),
        "!".repeat(9000),
        "a".to_owned() + &".a".repeat(4000),
    ] {
        assert!(matches!(evaluate(&text), Err(Error::TooLarge | Error::Invalid(_))));
    }
}

#[test]
fn an_error_names_the_fault_and_quotes_no_value() {
    for (text, says) in [
        ("status.phase ==", "line 1"),
        ("status.gone", "no field gone"),
        ("status.password + 1", "fails with"),
    ] {
        let error = evaluate(text).unwrap_err().to_string();
        assert!(error.contains(says) && !error.contains("hunter2"), "{error}");
    }
}

proptest! {
    #[test]
    fn a_text_that_does_not_compile_says_why(text in r#"(status|\.|\?|peers|all|has|x|[(){}\[\],:+'"\\ 0-9é-]){0,12}"#) {
        if let Err(Error::Invalid(why)) = evaluate(&text) {
            prop_assert!(!why.is_empty());
        }
    }
}

#[test]
fn it_has_the_libraries_of_gos_cel() {
    for (text, expected) in [
        (r#"cel.bind(n, item.name, cel.bind(m, n + "-x", m + n))"#, json!("a1-xa1")),
        ("math.abs(-2) + lists.range(3).reverse()[0]", json!(4)),
        (
            "[sets.contains([1, 2], [2]), sets.equivalent([1], [1, 1]), sets.intersects([1], [2])]",
            json!([true, true, false]),
        ),
        (
            r#"[regex.extract(item.name, "a([0-9])").orValue("-"), regex.extract("b", "a").orValue("-")]"#,
            json!(["1", "-"]),
        ),
        (r#"regex.extractAll("a1 b2", "[0-9]")"#, json!(["1", "2"])),
        (r#"regex.replace(item.name, "(a)(1)", "\\2$1\\1")"#, json!("1$1a")),
    ] {
        let result = Expression::compile(text).unwrap().evaluate(&json!({"item": {"name": "a1"}}));
        assert_eq!(result, Ok(expected), "{text}");
    }
    let doubling = (0..30).fold("a".to_owned(), |inner, _| format!("cel.bind(a, a + a, {inner})"));
    let doubled =
        Expression::compile(&doubling).and_then(|all| all.evaluate(&json!({"a": "12345678"})));
    assert!(matches!(doubled, Err(Error::TooCostly | Error::TooLarge)), "{doubled:?}");
}
