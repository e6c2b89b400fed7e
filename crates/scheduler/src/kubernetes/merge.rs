//! Lays the user's part of a manifest over rankrun's.

use serde_json::Value;

/// Items with the same value of the first of these keys that they have are the same item.
const IDENTITIES: [&str; 2] = ["mountPath", "name"];

fn identity(item: &Value) -> Option<&Value> {
    IDENTITIES.iter().find_map(|key| item.get(key))
}

/// Maps merge and null deletes. Lists of named items merge by name, and other lists replace.
pub fn merge(base: &mut Value, over: &Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                if value.is_null() {
                    base.remove(key);
                } else {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(over))
            if over.iter().all(|item| identity(item).is_some()) =>
        {
            for item in over {
                match base
                    .iter_mut()
                    .find(|known| identity(known) == identity(item))
                {
                    Some(known) => merge(known, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, over) => base.clone_from(over),
    }
}
