# Runs parts, which are lists of stages, within their time, and keeps one archive of their reports.
# shellcheck shell=bash
#
# The caller defines a function part_N for each part, which calls `stage`, and then calls run_parts.
# A stage's command runs in its part's folder of reports, and may be a function of the caller's.

# What a stage that has run out of time gets, to write its report before it is killed.
readonly grace_seconds=5
readonly skipped_status=77

mode=run # or plan, under which `stage` only prints its name and its limit
running= # the process that leads the current stage's group
cut_short=

# skip REASON: ends the stage whose command calls it.
skip() {
  echo "$1"
  exit "$skipped_status"
}

# plan_of PART: prints each stage's name and limit.
plan_of() { mode=plan "part_$1"; }

# verdict_of STATUS LOG: prints a verdict and its reason, with a tab between them.
verdict_of() {
  local status=$1 log=$2
  local failures='^FAIL: |^\[  FAILED  \]|^========= (Invalid|Uninitialized|Error: Race|Barrier)'
  # A program that skips some of its cases, or whose filter matches none, still exits 0.
  local gaps='^PASS: .* skip|^\[  SKIPPED \]|^\[  PASSED  \] 0 tests'
  if ((status == skipped_status)); then
    printf 'SKIPPED\t%s' "$(tail -n 1 "$log")"
  elif grep -q '^=========.*Device not supported' "$log"; then
    printf 'SKIPPED\tcompute-sanitizer does not support this device'
  elif grep -Eq "$failures" "$log"; then
    printf 'FAIL\tsee %s' "${log##*/}"
  elif ((status == 0)) && grep -Eq "$gaps" "$log"; then
    printf 'NO VERDICT\tsome of it did not run; see %s' "${log##*/}"
  else
    case $status in
      0) printf 'pass\t' ;;
      3) printf 'NO VERDICT\tsee %s' "${log##*/}" ;;
      124) printf 'NO VERDICT\t%s' "${cut_short:-it ran out of time}" ;;
      137) printf 'NO VERDICT\tit was killed, for its time or its memory' ;;
      *) printf 'FAIL\tstatus %s; see %s' "$status" "${log##*/}" ;;
    esac
  fi
}

# speeds_in LOG: prints the table and the ratios, if the log is one of `optbench bench`.
speeds_in() {
  awk '/^ +# status.* par\/s /, /^Threads of this/ { if (!/^Threads /) print }
       /^Speed per parameter/, /^$/ { print }' "$1" | grep -Ev ': (checking case|round) [0-9]+$'
}

summary_line() { printf '%-11s %-21s %5s  %s\n' "$@" | sed 's/ *$//'; }

# The archive is replaced whole, so that a kill at any moment leaves one that opens.
refresh_archive() {
  # Status 1 means that a file changed while it was read, which leaves the archive sound.
  tar -C "${reports%/*}" -czf "$archive.partial" "${reports##*/}" || (($? == 1)) || return
  mv -f "$archive.partial" "$archive"
}

# run_within SECONDS LOG COMMAND...: gives the command's status, or 124 if it was stopped.
run_within() {
  local seconds=$1 log=$2 status
  shift 2
  : >"$log"
  ((seconds > 0)) || return 124
  (
    cd "${log%/*}" || exit 2
    # shellcheck disable=SC2016
    exec timeout --kill-after "$grace_seconds" "$seconds" bash -c "$(declare -f)"'; "$@"' stage "$@"
  ) </dev/null >"$log" 2>&1 &
  running=$!
  # A signal ends a wait early, and leaves the stage running.
  [[ -n $cut_short ]] || wait "$running" 2>/dev/null
  status=$?
  if [[ -n $cut_short ]]; then
    while kill -TERM "$running" 2>/dev/null; do wait "$running" 2>/dev/null; done
    status=124
  fi
  kill -KILL -- "-$running" 2>/dev/null
  running=
  return "$status"
}

# stage NAME SECONDS COMMAND...: succeeds only if the stage passed. A stage also has the time that
# those before it left over, so a part ends within the sum of its limits.
stage() {
  if [[ $mode == plan ]]; then
    echo "$1 $2"
    return
  fi
  [[ -z $cut_short ]] || return
  local name=$1 start=$SECONDS log=$folder/$1.log verdict reason line speeds
  deadline=$((deadline + $2))
  shift 2
  stage_name=$name run_within "$((deadline - SECONDS))" "$log" "$@"
  IFS=$'\t' read -r verdict reason < <(verdict_of $? "$log")
  line=$(summary_line "$verdict" "$name" "$((SECONDS - start)) s" "$reason")
  # Until now, the summary said that the stage had not finished.
  line=$line awk -v name="$name" '$1 == "UNFINISHED" && $2 == name { $0 = ENVIRON["line"] } 1' \
    "$folder/summary.txt" >"$folder/summary.new" && mv "$folder/summary.new" "$folder/summary.txt"
  speeds=$(speeds_in "$log")
  [[ -z $speeds ]] || printf '%s, %s\n%s\n\n' "$name" "$label" "$speeds" >>"$folder/speeds.txt"
  refresh_archive
  printf '%s\n' "$line" ${speeds:+"$speeds"}
  [[ $verdict == pass ]]
}

# run_parts LABEL REPORTS ARCHIVE PART...
# Gives 1 if a stage failed, 0 if all passed, and otherwise 3. The label heads all that it writes.
# What earlier calls left of other parts stays in the folder REPORTS, and so in the archive.
run_parts() {
  local label=$1 reports archive part folder deadline name summaries=()
  reports=$(realpath -m -- "$2") archive=$(realpath -m -- "$3")
  shift 3
  export skipped_status stage_name
  trap 'cut_short="a signal cut it short"' HUP INT TERM
  # A terminal that has gone must not end the run.
  trap : PIPE
  for part; do
    folder=$reports/part-$part
    rm -rf "$folder" && mkdir -p "$folder" || return 2
    summaries+=("$folder/summary.txt")
    {
      echo "Part $part, $label"
      plan_of "$part" | while read -r name _; do summary_line UNFINISHED "$name"; done
    } >"$folder/summary.txt"
  done
  refresh_archive || return 2
  for part; do
    folder=$reports/part-$part deadline=$SECONDS
    [[ -n $cut_short ]] || { echo "Part $part, $label" && "part_$part"; }
  done
  local word=PASS status=0
  if grep -q '^FAIL ' "${summaries[@]}"; then
    word=FAIL status=1
  elif grep -Evq '^(pass|Part) ' "${summaries[@]}"; then
    word="NO VERDICT" status=3
  fi
  echo
  grep -Evh '^(pass|Part) ' "${summaries[@]}"
  if ! refresh_archive; then
    echo "NO VERDICT: cannot write $archive"
    return $((status == 1 ? 1 : 3))
  fi
  echo "$word, $label: $(cat "${summaries[@]}" | grep -c '^pass ') of" \
    "$(cat "${summaries[@]}" | grep -vc '^Part ') stages passed"
  echo "Reports: $archive"
  return "$status"
}
