//! Generators of JSON and of schemas.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, json};

const KEYS: [&str; 14] = [
    "a",
    "a",
    "b",
    "b",
    "B",
    "two words",
    "é",
    "type",
    "$ref",
    "a.b-c",
    "dc:title",
    "a>b",
    " a",
    "'a'",
];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const REFERENCES: [&str; 5] = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/nowhere"];

pub fn key() -> impl Strategy<Value = String> {
    select(&KEYS[..]).prop_map(str::to_owned)
}

fn map_of(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Map<String, Value>> {
    prop::collection::vec((key(), values), 0..4).prop_map(Map::from_iter)
}

pub fn value() -> impl Strategy<Value = Value> {
    let texts = ["", "7", "007", "True", "null", "[1]", " a ", "\n", "\"\\", "界🦀", "{a:", "<"];
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-20..20).prop_map(Value::from),
        select(vec![0.5, -3.0, 1e21, 1e-7]).prop_map(Value::from),
        select(texts.to_vec()).prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 12, 3, |inner| {
        let list = prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from);
        prop_oneof![list, map_of(inner).prop_map(Value::from)]
    })
}

/// A valid schema, though it may be cyclic, unsatisfiable or refer to nothing.
fn subschema() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        4 => select(&TYPES[..]).prop_map(|name| json!({"type": name})),
        1 => prop::sample::subsequence(&TYPES[..], 2).prop_map(|names| json!({"type": names})),
        1 => select(&REFERENCES[..]).prop_map(|target| json!({"$ref": target})),
        1 => any::<bool>().prop_map(Value::from),
        1 => value().prop_map(|value| json!({"const": value})),
        2 => prop::collection::vec(value(), 1..4).prop_map(|values| json!({"enum": values})),
        1 => (-30..30, 0..60, 1..8).prop_map(|(least, span, step)| {
            json!({"type": "integer", "minimum": least, "maximum": least + span, "multipleOf": step})
        }),
        1 => (0..3, 0..4).prop_map(|(least, span)| {
            json!({"type": "string", "minLength": least, "maxLength": least + span})
        }),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let array = (inner.clone(), 0..3).prop_map(|(items, least)| {
            json!({"type": "array", "items": items, "minItems": least, "maxItems": 3})
        });
        let members = prop::collection::vec(inner.clone(), 1..3);
        let union = (select(&["anyOf", "allOf"][..]), members)
            .prop_map(|(keyword, members)| json!({keyword: members}));
        prop_oneof![array, union, object(inner)]
    })
}

fn object(fields: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    (map_of(fields), 0..4usize, any::<bool>()).prop_map(|(properties, count, is_open)| {
        let required: Vec<_> = properties.keys().take(count).collect();
        json!({"type": "object", "properties": properties, "required": required,
               "additionalProperties": is_open})
    })
}

/// The schema of an object, with definitions.
pub fn schema() -> impl Strategy<Value = Value> {
    (object(subschema()), subschema(), subschema()).prop_map(|(mut root, a, b)| {
        root["$defs"] = json!({"a": a, "b": b});
        root
    })
}

/// A schema in which any keyword may have any value.
pub fn malformed_schema() -> impl Strategy<Value = Value> {
    let keywords = "type enum const $ref $defs anyOf allOf oneOf items prefixItems properties \
        required additionalProperties patternProperties minItems maxItems minLength maxLength \
        minProperties maxProperties minimum maximum multipleOf pattern format description default \
        x-guidance $schema";
    let extremes = [
        json!(u64::MAX),
        json!(i64::MIN),
        json!(1e308),
        json!(1e-308),
        json!(0),
        json!(4_294_967_295_u32),
        json!("(a|b)*a(a|b){40}"),
        json!("^(a{999}){999}$"),
        json!("[^\\s\\S]"),
        json!("date-time"),
        json!("界".repeat(40)),
    ];
    let leaf = prop_oneof![value(), select(extremes.to_vec()), subschema()];
    let keyword = select(keywords.split(' ').collect::<Vec<_>>()).prop_map(str::to_owned);
    let keywords = move |inner: BoxedStrategy<Value>| {
        prop::collection::vec((keyword.clone(), inner), 1..4).prop_map(Value::from_iter)
    };
    let nested = keywords.clone();
    let inner = leaf.prop_recursive(3, 12, 3, move |inner| {
        let list = prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from);
        prop_oneof![list, map_of(inner.clone()).prop_map(Value::from), nested(inner)]
    });
    keywords(inner.boxed())
}

/// Whether `value` fits, for the keywords that [`schema`] uses.
pub fn fits(value: &Value, schema: &Value, root: &Value, depth: usize) -> bool {
    let Some(keywords) = schema.as_object() else { return *schema != false };
    // Only a cycle of references goes this deep.
    if depth > 200 {
        return false;
    }
    let inner = |value: &Value, schema: &Value| fits(value, schema, root, depth + 1);
    let length = value.as_str().map(|text| text.chars().count() as f64);
    let count = value.as_array().map(|items| items.len() as f64);
    let mut fields = value.as_object().into_iter().flatten();
    let fields_fit = fields.all(|(key, field)| {
        inner(field, schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]))
    });
    let holds = |(keyword, given): (&String, &Value)| {
        let mut members = given.as_array().map_or(std::slice::from_ref(given), |it| it).iter();
        let bound = given.as_f64().unwrap_or_default();
        match keyword.as_str() {
            "type" => members.any(|name| has_type(value, name.as_str().unwrap())),
            "const" => is_equal(value, given),
            "enum" => members.any(|member| is_equal(value, member)),
            "$ref" => {
                root.pointer(&given.as_str().unwrap()[1..]).is_some_and(|it| inner(value, it))
            }
            "anyOf" => members.any(|member| inner(value, member)),
            "allOf" => members.all(|member| inner(value, member)),
            "items" => value.as_array().into_iter().flatten().all(|item| inner(item, given)),
            "required" => members.all(|key| value.get(key.as_str().unwrap()).is_some()),
            "minimum" => value.as_f64().is_none_or(|number| number >= bound),
            "maximum" => value.as_f64().is_none_or(|number| number <= bound),
            "multipleOf" => value.as_f64().is_none_or(|number| number % bound == 0.0),
            "minLength" => length.is_none_or(|length| length >= bound),
            "maxLength" => length.is_none_or(|length| length <= bound),
            "minItems" => count.is_none_or(|count| count >= bound),
            "maxItems" => count.is_none_or(|count| count <= bound),
            _ => true,
        }
    };
    fields_fit && keywords.iter().all(holds)
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || name == "integer" && number.as_f64().unwrap().fract() == 0.0
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

/// JSON Schema takes `3` and `3.0` for the same.
fn is_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => left.as_f64() == right.as_f64(),
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(a, b)| is_equal(a, b))
        }
        (Value::Object(left), Value::Object(right)) => {
            let is_in_right = |(key, a)| right.get(key).is_some_and(|b| is_equal(a, b));
            left.len() == right.len() && left.iter().all(is_in_right)
        }
        _ => left == right,
    }
}
