# The update rules. Each has files of its name, which docs/architecture.md lists. Add a rule at the
# end: digests depend on the order in which the rules first name their slots.
set(optbench_rules
    adam
    sgd
    lion
    muon
    adafactor
    lamb
    radam
    nadam
    adamax
    adagrad
    rmsprop
    adadelta
    ademamix
    optimi_adam
    unknown)

# The specs lie in the Python package, which reads them where this program is not installed.
set(specs ${PROJECT_SOURCE_DIR}/tools/python/optbench)

function(read_spec name result)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${specs}/${name}.json)
  file(READ ${specs}/${name}.json text)
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# Joins copies of `line`, with each further argument in turn in the place of %.
function(expand result line)
  set(text "")
  foreach(item IN LISTS ARGN)
    string(REPLACE % ${item} filled "${line}")
    string(APPEND text "${filled}")
  endforeach()
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

function(generate name text)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/include/generated/${name} @ONLY CONTENT "@text@")
endfunction()

block()
  set(most_moments 0)
  foreach(rule IN LISTS optbench_rules)
    read_spec(rules/${rule} spec)
    string(APPEND rule_specs ", \"${rule}\": ${spec}")
    string(JSON count LENGTH "${spec}" slots)
    if(count GREATER most_moments)
      set(most_moments ${count})
    endif()
    math(EXPR last "${count} - 1")
    foreach(index RANGE ${last})
      string(JSON moment GET "${spec}" slots ${index} name)
      list(APPEND moments ${moment})
    endforeach()
    if(EXISTS ${PROJECT_SOURCE_DIR}/kernels/rules/${rule}.h)
      list(APPEND rules_with_kernels ${rule})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES moments)

  expand(rules " X(%)" ${optbench_rules})
  expand(kernels " X(%)" ${rules_with_kernels})
  expand(moments " X(%)" ${moments})
  generate(rule_names.h "// Made by cmake/rules.cmake. Each list applies the macro X to every name in it.
#pragma once
#define OPTBENCH_RULES(X)${rules}
#define OPTBENCH_RULES_WITH_KERNELS(X)${kernels}
#define OPTBENCH_MOMENTS(X)${moments}
#define OPTBENCH_MOST_MOMENTS ${most_moments}
#define OPTBENCH_ENUMERATOR(name) name,
")
  expand(includes "#include \"kernels/rules/%.h\"\n" ${rules_with_kernels})
  generate(kernel_rules.h "${includes}")
  expand(includes "#include \"lib/reference/rules/%.h\"\n" ${optbench_rules})
  generate(reference_rules.h "${includes}")
  read_spec(formats formats)
  read_spec(variants variants)
  generate(specs.h "R\"specs({\"formats\": ${formats}, \"variants\": ${variants}${rule_specs}})specs\"\n")
endblock()
include_directories(${PROJECT_BINARY_DIR}/include)
