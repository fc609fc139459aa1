# Where jq and jaq differ, jq's meaning. gnmic gives a program no environment and no output.
def env: {};
def debug: .;
def stderr: .;
def _whole: if isnumber and . == floor and abs < 9e18 then floor end;
def _text: tostring;
def tostring: _whole | _text;
def tostring_or_empty: if . == null then "" else tostring end;
def join($separator):
  reduce (.[] | tostring_or_empty) as $part (null; if . == null then $part else . + $separator + $part end)
  // "";
def trim_start($prefix): ltrimstr($prefix);
def trim_end($suffix): rtrimstr($suffix);
def ltrimstr($prefix): if isstring and ($prefix | isstring) then trim_start($prefix) end;
def rtrimstr($suffix): if isstring and ($suffix | isstring) then trim_end($suffix) end;
def from_entries:
  reduce .[] as $entry ({};
    .[$entry | .key // .Key // .name // .Name] = ($entry | if has("value") then .value else .Value end));
def with_entries(f): to_entries | map(f) | from_entries;
def IN(source): . as $value | any(source; . == $value);
def IN(values; source): any(values | IN(source); .);

# jaq assigns nothing below null, and jq makes the maps on the way.
def _with_parents(place):
  reduce path(place) as $path (.;
    reduce range($path | length) as $depth (.;
      if getpath($path[:$depth]) == null then setpath($path[:$depth]; {}) end));
def _update(place; f): _with_parents(place) | place |= f;
def _assign(place; $value): _update(place; $value);
def _update_absent(place; $value): _update(place; . // $value);
def _update_add(place; $value): _update(place; . + $value);
def _update_subtract(place; $value): _update(place; . - $value);
def _update_multiply(place; $value): _update(place; . * $value);
def _update_divide(place; $value): _update(place; . / $value);
def _update_remainder(place; $value): _update(place; . % $value);
def setpath($path; $value): _assign(getpath($path); $value);
def delpaths($paths):
  reduce ($paths | unique | reverse[]) as $path (.;
    if getpath($path[:-1]) != null then getpath($path) |= empty end);
def del(place): delpaths([path(place)]);
