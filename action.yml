name: dmagate
description: Test what a misbehaving PCI device can do to a kernel, and fail on a regression.
inputs:
  kernel:
    description: The parts of the kernel, one path a line.
    required: true
  args:
    description: More options for `dmagate run`, one word a line.
    default: ""
  diff:
    description: On a pull request, give its patch to `--diff`. With `false`, every cell runs.
    default: "true"
  out:
    description: The folder for results and reports.
    default: dmagate-out
  wheel:
    description: The path or URL of a wheel from `make dist`. With it, QEMU is not built and no package is installed.
    default: ""
runs:
  using: composite
  steps:
    - id: key
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        digest=$(find qemu-patches malicious-nic guest-kernel harness/dmagate/{architectures,builds,host,sources} \
          -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum |
          sha256sum | cut -c1-16)
        echo "key=dmagate-$ImageOS-$digest" >>"$GITHUB_OUTPUT"
        echo "DMAGATE_CACHE=$RUNNER_TEMP/dmagate" >>"$GITHUB_ENV"
    - id: cache
      if: inputs.wheel == ''
      uses: actions/cache/restore@v4
      with:
        key: ${{ steps.key.outputs.key }}
        path: |
          ${{ runner.temp }}/dmagate/sources
          ${{ runner.temp }}/dmagate/qemu
          ${{ runner.temp }}/dmagate/nic
    - shell: bash
      env:
        KERNEL: ${{ inputs.kernel }}
        WHEEL: ${{ inputs.wheel }}
      run: |
        words=()
        while read -r part; do [ -z "$part" ] || words+=(--kernel "$part"); done <<<"$KERNEL"
        # GitHub does not enforce `required`, and without --kernel the reference kernel would pass in its place.
        [ "${#words[@]}" -gt 0 ] || { echo "dmagate: the input 'kernel' is empty" >&2; exit 2; }
        if [ -n "$WHEEL" ]; then
          python3 -m venv --clear "$GITHUB_ACTION_PATH/.venv"
          "$GITHUB_ACTION_PATH/.venv/bin/pip" install --quiet "$WHEEL"
        else
          make -C "$GITHUB_ACTION_PATH" setup
        fi
        "$GITHUB_ACTION_PATH/.venv/bin/dmagate" build "${words[@]}"
    # Saved before the run, so that a failed gate does not cost the next job a build.
    - if: inputs.wheel == '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        key: ${{ steps.key.outputs.key }}
        path: |
          ${{ runner.temp }}/dmagate/sources
          ${{ runner.temp }}/dmagate/qemu
          ${{ runner.temp }}/dmagate/nic
    - shell: bash
      env:
        KERNEL: ${{ inputs.kernel }}
        ARGS: ${{ inputs.args }}
        OUT: ${{ inputs.out }}
        DIFF: ${{ inputs.diff }}
      run: |
        words=(--out "$OUT")
        while read -r part; do [ -z "$part" ] || words+=(--kernel "$part"); done <<<"$KERNEL"
        while read -r word; do [ -z "$word" ] || words+=("$word"); done <<<"$ARGS"
        run() { status=0; "$GITHUB_ACTION_PATH/.venv/bin/dmagate" run "${words[@]}" "$@" || status=$?; }
        patch=$RUNNER_TEMP/dmagate.patch
        : >"$patch"
        if [ "$GITHUB_EVENT_NAME" = pull_request ] && [ "$DIFF" != false ]; then
          # GITHUB_SHA is the request's merge into its base, whose parents a shallow checkout lacks.
          git rev-parse --quiet --verify "$GITHUB_SHA^1" >/dev/null ||
            git fetch --quiet --no-tags --depth=2 origin "$GITHUB_SHA" ||
            { echo "dmagate: cannot fetch the patch; check out with fetch-depth: 2, or set diff: false" >&2; exit 2; }
          git diff --no-color --no-ext-diff --function-context "$GITHUB_SHA^1" "$GITHUB_SHA" >"$patch"
        fi
        # What a guest prints is no workflow command.
        token=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
        echo "::stop-commands::$token"
        status=4
        [ ! -s "$patch" ] || run --diff "$patch"
        # A patch that concerns no cell may change the config or the kernel's version, so then all of them run.
        [ "$status" != 4 ] || run
        echo "::$token::"
        [ ! -f "$OUT/results.json" ] || "$GITHUB_ACTION_PATH/.venv/bin/dmagate" report "$OUT" --format github || true
        [ ! -f "$OUT/summary.md" ] || cat "$OUT/summary.md" >>"$GITHUB_STEP_SUMMARY"
        exit "$status"
